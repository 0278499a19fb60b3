"""The metrics of the model that a Trainer publishes, and whether it is NaN."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from tfx_flock import jsonable
from tfx_flock.jsonable import JsonObject
from tfx_flock.launch.step import Step
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Epoch, Trained
from tfx_flock.storage.run import Run
from tfx_flock.training import metrics

FILE = "metrics.json"
_MAX_PROPERTIES = 50
_LOSS = re.compile(r"(.*[^a-z])?loss", re.IGNORECASE)
_OUR_KEYS = ({"version", "metrics"}, {"version", "metrics", "epoch", "last_epoch"})


@dataclass(frozen=True)
class FinalMetrics:
    """What a finished job has left on record of its model."""

    values: dict[str, float]
    last: Epoch | None
    weights: Trained

    @classmethod
    def of(cls, run: Run, model_run: Location) -> FinalMetrics:
        """From the epoch that the weights are from, or for a custom loop the last of each TensorBoard scalar."""
        last, weights = run.latest_epoch.read(), run.final_weights.read() or Trained(None, [])
        if not last:
            found = metrics.read_metrics(model_run.uri) if model_run.names() else {}
            return cls({name: points[-1].value for name, points in found.items()}, None, weights)
        values = dict((weights.restored or last).logs)
        for checkpoint in run.evaluated_checkpoints()[-1:]:
            if scored := run.evaluation(checkpoint).read():
                values |= {f"evaluator/{name}": value for name, value in scored.metrics.items()}
        return cls(values, last, weights)

    @property
    def nan_problem(self) -> str | None:
        """What is NaN or infinite, among the losses and the weights."""
        losses = {name: value for name, value in self.values.items() if _LOSS.fullmatch(name)}
        found = [f"{name} is {value}" for name, value in losses.items() if not math.isfinite(value)][:3]
        if self.weights.not_numbers:
            found.append(f"its weights hold NaN or infinity, as in {', '.join(self.weights.not_numbers)}")
        return "; ".join(found) or None

    def record(self, step: Step, model_run: Location) -> None:
        finite = [(f"metrics/{key}", value) for key, value in self.values.items() if math.isfinite(value)]
        step.record(dict(finite[:_MAX_PROPERTIES]), only="model")
        stored: dict[str, object] = {"version": 1, "metrics": _strict(self.values)}
        if (restored := self.weights.restored) and self.last:
            step.say(f"the model has the weights of {restored}")
            step.record({"restored_epoch": restored.done}, only="model")
            stored |= {"epoch": restored.done, "last_epoch": _strict(self.last.logs)}
        elif self.weights.is_of_no_epoch and not self.nan_problem:
            step.record({"metrics_are_of_other_weights": 1}, only="model")
            step.say(
                "WARNING: the model's weights have changed since its last epoch, as with use_ema, so that epoch's "
                "metrics may not be the model's. Evaluate it after fit, and pass the result to report_metrics."
            )
        if self.values and _is_users(model_run / FILE):
            step.say(f"WARNING: run_fn wrote a {FILE} of its own, so the final metrics are properties only.")
        elif self.values:
            (model_run / FILE).write_json(stored)


def _strict(values: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def _is_users(file: Location) -> bool:
    try:
        return set(jsonable.load(JsonObject, file.read_json())) not in _OUR_KEYS
    except FileNotFoundError:
        return False
    except ValueError:
        return True
