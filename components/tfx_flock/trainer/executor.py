"""The Trainer's executor."""

from __future__ import annotations

import contextlib
import hashlib
import json
import secrets
import time

from tfx_flock.errors import JobError
from tfx_flock.launch import examples, launch, preflight, user_code
from tfx_flock.launch.step import Properties, Step, uris
from tfx_flock.report import cost
from tfx_flock.runtime import rendezvous
from tfx_flock.runtime.program import Artifacts, Context
from tfx_flock.settings.work import Replicas
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.storage.location import BRIEF_SECONDS, Location
from tfx_flock.storage.run import Run, State
from tfx_flock.tracking import steps as tracking
from tfx_flock.tracking.executor import Executor
from tfx_flock.tracking.feeds import TrainingFeed
from tfx_flock.trainer import layout
from tfx_flock.trainer.final_metrics import FinalMetrics

FAIL_ON_NAN = "flock_fail_on_nan"
_NAN_ADVICE = "Look for NaN in the data, lower the learning rate, or clip the gradients."


class TrainerExecutor(Executor):
    """The Trainer's executor. It also runs on the stock Trainer's execution properties alone."""

    def Do(self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties) -> None:
        step = Step("trainer", input_dict, output_dict, exec_properties, self.context)
        user_code.check(step, "run_fn")
        decided = layout.decide(exec_properties)
        model, state, listeners = step.output("model"), step.default_state("model"), self.listeners_of(step)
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
            keeps_curves=bool(listeners),
        )
        tracked = tracking.describe(step, state, plan.lineage, decided.replicas, decided.backend)
        with tracking.tracked(listeners, tracked, lambda: TrainingFeed(state, step), step, state):
            _train(step, decided, state, plan)


def _train(step: Step, decided: layout.Layout, state: State, plan: TrainingPlan) -> None:
    model, model_run = step.output("model"), step.output("model_run")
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
            accept=lambda run: _accept_model(step, run, model_run),
        ).run()
    except BaseException:
        with contextlib.suppress(OSError):
            model.within(BRIEF_SECONDS).clear(keep=plan.found_in_model)  # The rest is half-written.
        raise
    step.record({"job_name": name})
    try:
        step.record_cost(cost.of(run, None))
        state.recovery(plan.lineage).parent.clear()
    except (OSError, ValueError) as error:
        step.say(f"WARNING: the model is saved, but noting its cost or removing checkpoints failed: {error}")


def _accept_model(step: Step, run: Run, model_run: Location) -> None:
    """Records its metrics. Raises JobError if it is NaN and the step is set to fail for that."""
    must_fail, final = step.text(FAIL_ON_NAN) == "true", None
    try:
        final = FinalMetrics.of(run, model_run)
        final.record(step, model_run)
    except (OSError, ValueError) as error:
        if must_fail and final is None:
            raise JobError(
                f"With fail_on_nan=True the model's metrics must be read, and that failed: {error}"
            ) from None
        step.say(f"WARNING: the model is saved, but noting its metrics failed: {error}")
    if problem := final and final.nan_problem:
        if must_fail:
            raise JobError(f"Training has DIVERGED, and fail_on_nan=True: {problem}. {_NAN_ADVICE}")
        step.record({"has_nan": 1}, only="model")
        step.say(f"WARNING: training has DIVERGED: {problem}. {_NAN_ADVICE} fail_on_nan=True would fail the step.")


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
