"""The Trainer's executor."""

from __future__ import annotations

import math
import time
from typing import Any

from tfx_flock.steps import component, examples, launch, user_code
from tfx_flock.steps.run import Run
from tfx_flock.storage import Location
from tfx_flock.trainer import layout
from tfx_flock.training import metrics

_MAX_PROPERTIES = 50


class TrainerExecutor(component.Executor):
    """Also runs on the stock Trainer's execution properties alone."""

    def Do(self, input_dict: launch.Artifacts, output_dict: launch.Artifacts, exec_properties: dict[str, Any]) -> None:
        step = launch.Step("trainer", input_dict, output_dict, exec_properties, self.context)
        user_code.check(exec_properties, "run_fn")
        decided = layout.decide(exec_properties)
        model, model_run = step.output("model"), step.output("model_run")
        plan = {
            "replicas": decided.replicas.to_json(),
            "borrows_evaluator": decided.borrows_evaluator,
            "needs_eval_fn": decided.needs_eval_fn,
            "frozen_after": 60,
        }
        state = step.default_state("model")
        launch.check_surroundings(step, decided.backend, state)
        examples.check(step)
        job = launch.Launch(step, decided.backend, state, decided.shape(step.title), plan, lambda: bool(model.names()))
        try:
            run, name = job.run(_Relay(step))
        except BaseException:
            model.clear()  # Whatever is there is half-written.
            raise
        final = _final_metrics(run, model_run)
        if final:
            (model_run / "metrics.json").write_json({"version": 1, "metrics": final})
        finite = [(f"metrics/{key}", value) for key, value in final.items() if math.isfinite(value)]
        component.record({"model": output_dict["model"]}, dict(finite[:_MAX_PROPERTIES]))
        component.record(output_dict, {"job_name": name})


class _Relay:
    """Prints the chief's latest epoch now and then, and each of the replicas' notices once."""

    def __init__(self, step: launch.Step) -> None:
        self._step = step
        self._said: set[str] = set()
        self._last_line, self._last_time = "", 0.0

    def __call__(self, run: Run) -> None:
        for name in (run.place / "notices").names():
            if name not in self._said:
                self._said.add(name)
                self._step.say((run.place / "notices" / name).read_json()["text"])
        if epoch := run.read_note("progress"):
            values = " ".join(f"{name}={value:.4g}" for name, value in epoch["logs"].items())
            line = f"epoch {epoch['done']}/{epoch['total']} {values}"
            if line != self._last_line and (epoch["is_last"] or time.monotonic() - self._last_time >= 5):
                self._last_line, self._last_time = line, time.monotonic()
                self._step.say(line)


def _final_metrics(run: Run, model_run: Location) -> dict[str, float]:
    """The last epoch's logs, or for a custom loop the last of each TensorBoard scalar."""
    epoch = run.read_note("progress")
    if not epoch:
        found = metrics.read_metrics(model_run.uri) if model_run.names() else {}
        return {name: points[-1].value for name, points in found.items()}
    final: dict[str, float] = epoch["logs"]
    for name in (run.place / "evaluations").names()[-1:]:
        evaluated = (run.place / "evaluations" / name).read_json()["metrics"]
        final |= {f"evaluator/{key}": value for key, value in evaluated.items()}
    return final
