"""The Trainer's executor."""

from __future__ import annotations

import math
import time
from typing import Any

from tfx_flock.steps import component, examples, launch, user_code
from tfx_flock.steps.run import Run
from tfx_flock.steps.task import Task
from tfx_flock.storage import Location
from tfx_flock.trainer import layout
from tfx_flock.training import metrics

_MAX_PROPERTIES = 50
_METRICS = "metrics.json"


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
        plan["found_in_model"] = found = _found_in(model, state, step.execution)
        job = launch.Launch(
            step, decided.backend, state, decided.shape(step.title), plan, lambda: bool(model.names()), _train_here
        )
        try:
            run, name = job.run(_Relay(step))
        except BaseException:
            model.clear(keep=found)  # The rest is half-written.
            raise
        final = _final_metrics(run, model_run)
        if final and _is_users(model_run / _METRICS):
            step.say(f"WARNING: run_fn wrote a {_METRICS} of its own, so the final metrics are properties only.")
        elif final:
            (model_run / _METRICS).write_json({"version": 1, "metrics": final})
        finite = [(f"metrics/{key}", value) for key, value in final.items() if math.isfinite(value)]
        component.record({"model": output_dict["model"]}, dict(finite[:_MAX_PROPERTIES]))
        component.record(output_dict, {"job_name": name})


def _train_here(task: Task) -> None:
    from tfx_flock.trainer import tasks

    tasks.train_in_process(task)


def _found_in(model: Location, state: Location, execution: str) -> list[str]:
    """The files that were in the model's folder before this execution first ran, and so are not ours to delete."""
    for run in Run.all_in(state):
        if run.execution == execution and run.read_note("job"):
            return list(run.read_invocation().plan.get("found_in_model", []))
    return [file.uri.removeprefix(f"{model}/") for file in model.files()]


def _is_users(file: Location) -> bool:
    try:
        return set(file.read_json()) != {"version", "metrics"}
    except FileNotFoundError:
        return False
    except (ValueError, TypeError):
        return True


class _Relay:
    """Prints the chief's latest epoch now and then."""

    def __init__(self, step: launch.Step) -> None:
        self._step = step
        self._last_line, self._last_time = "", 0.0

    def __call__(self, run: Run) -> None:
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
