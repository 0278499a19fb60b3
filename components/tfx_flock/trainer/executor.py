"""The Trainer's executor."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import secrets
import time

from tfx_flock import jsonable
from tfx_flock.jsonable import JsonObject
from tfx_flock.launch import component, examples, launch, preflight, user_code
from tfx_flock.launch.step import Properties, Step, uris
from tfx_flock.report import cost
from tfx_flock.runtime import rendezvous
from tfx_flock.runtime.program import Artifacts, Context
from tfx_flock.settings.work import Replicas
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.storage.location import BRIEF_SECONDS, Location
from tfx_flock.storage.run import Run, State
from tfx_flock.trainer import layout
from tfx_flock.training import metrics

_MAX_PROPERTIES = 50
_METRICS = "metrics.json"


class TrainerExecutor(component.Executor):
    """The Trainer's executor. It also runs on the stock Trainer's execution properties alone."""

    def Do(self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties) -> None:
        step = Step("trainer", input_dict, output_dict, exec_properties, self.context)
        user_code.check(step, "run_fn")
        decided = layout.decide(exec_properties)
        model, model_run, state = step.output("model"), step.output("model_run"), step.default_state("model")
        launch.check_surroundings(step, decided.backend, state)
        if decided.replicas.workers > 1:
            preflight.check_keras(step, decided.backend, bool(decided.replicas.parameter_servers))
        examples.check(step)
        plan = TrainingPlan(
            replicas=decided.replicas.to_json(),
            borrows_evaluator=decided.borrows_evaluator,
            needs_eval_fn=decided.needs_eval_fn,
            frozen_after=60,
            found_in_model=_found_in(model, state, step.execution),
            inputs_digest=(digest := _digest_of_inputs(step, decided.replicas)),
            content_digest=(content := examples.digest_of_files(step)),
            lineage=_lineage(step, state, digest, content),
        )
        try:
            run, name = launch.Launcher(
                step,
                decided.backend,
                state,
                decided.shape(step.title),
                plan,
                has_outputs=lambda: any(model.files()),
                run_here=_train_here,
                show_progress=_EpochPrinter(step),
                progress=lambda run: rendezvous.progress(run.gang()),
            ).run()
        except BaseException:
            with contextlib.suppress(OSError):
                model.within(BRIEF_SECONDS).clear(keep=plan.found_in_model)  # The rest is half-written.
            raise
        step.record({"job_name": name})
        try:
            _record_metrics(step, run, model_run)
            step.record_cost(cost.of(run, None))
            state.recovery(plan.lineage).parent.clear()
        except (OSError, ValueError) as error:
            step.say(f"WARNING: the model is saved, but noting its figures or removing checkpoints failed: {error}")


def _record_metrics(step: Step, run: Run, model_run: Location) -> None:
    final = _final_metrics(run, model_run)
    finite = [(f"metrics/{key}", value) for key, value in final.items() if math.isfinite(value)]
    step.record(dict(finite[:_MAX_PROPERTIES]), only="model")
    if final and _is_users(model_run / _METRICS):
        step.say(f"WARNING: run_fn wrote a {_METRICS} of its own, so the final metrics are properties only.")
    elif final:
        (model_run / _METRICS).write_json({"version": 1, "metrics": final})


def _digest_of_inputs(step: Step, replicas: Replicas) -> str:
    """Of what the model depends on besides the code, which the replicas check."""
    stock = {key: str(value) for key, value in step.properties.items() if not key.startswith("flock_")}
    given = [list(uris(dict(sorted(step.inputs.items())))), stock, replicas.workers, replicas.parameter_servers]
    given += [replicas.processes_per_worker] if replicas.processes_per_worker else []
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()


def _lineage(step: Step, state: State, inputs_digest: str, content_digest: str) -> str:
    """A retry takes over from the try before it."""
    for run in state.runs()[-1:]:
        earlier, closed = run.invocation.read(), run.closed.read()
        if (closed and closed.outcome == "succeeded") or not (earlier and isinstance(earlier.plan, TrainingPlan)):
            break
        if earlier.plan.inputs_digest == inputs_digest and earlier.plan.content_digest in (content_digest, None):
            return earlier.plan.lineage
        step.say("Training runs from its start, as the inputs or the settings have changed since the last try.")
    return secrets.token_hex(8)


def _train_here(context: Context[TrainingPlan]) -> None:
    from tfx_flock.trainer import work

    work.train_in_process(context)


def _found_in(model: Location, state: State, execution: str) -> list[str]:
    """The files that were in the model's folder before this execution first ran."""
    for run in state.runs():
        if run.execution == execution and (first := run.invocation.read()) and isinstance(first.plan, TrainingPlan):
            return first.plan.found_in_model
    return [file.uri.removeprefix(f"{model}/") for file in model.files()]


def _is_users(file: Location) -> bool:
    try:
        return set(jsonable.load(JsonObject, file.read_json())) != {"version", "metrics"}
    except FileNotFoundError:
        return False
    except ValueError:
        return True


class _EpochPrinter:
    """Prints the chief's latest epoch now and then."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._last_line, self._last_time = "", 0.0

    def __call__(self, run: Run) -> None:
        if epoch := run.latest_epoch.read():
            line = str(epoch)
            if line != self._last_line and (epoch.is_last or time.monotonic() - self._last_time >= 5):
                self._last_line, self._last_time = line, time.monotonic()
                self._step.say(line)


def _final_metrics(run: Run, model_run: Location) -> dict[str, float]:
    """The last epoch's logs, or for a custom loop the last of each TensorBoard scalar."""
    epoch = run.latest_epoch.read()
    if not epoch:
        found = metrics.read_metrics(model_run.uri) if model_run.names() else {}
        return {name: points[-1].value for name, points in found.items()}
    last = (run.evaluation(name).read() for name in run.evaluated_checkpoints()[-1:])
    return epoch.logs | {
        f"evaluator/{key}": value for each in filter(None, last) for key, value in each.metrics.items()
    }
