"""The Tuner's executor."""

from __future__ import annotations

import contextlib
import math
import secrets

from tfx_flock.launch import examples, launch, preflight, rehearsal, user_code
from tfx_flock.launch.step import Properties, Step
from tfx_flock.report import cost, sources
from tfx_flock.report.live import LiveView
from tfx_flock.runtime.program import Artifacts, Context
from tfx_flock.search import events, journal
from tfx_flock.search.events import TrialStatus
from tfx_flock.search.ledger import Ledger
from tfx_flock.storage import notes
from tfx_flock.storage.invocation import SearchPlan
from tfx_flock.storage.location import Location
from tfx_flock.storage.run import Run, State, pointer_in
from tfx_flock.storage.stores.base import Unavailable
from tfx_flock.tracking import steps as tracking
from tfx_flock.tracking.executor import Executor
from tfx_flock.tracking.feeds import SearchFeed
from tfx_flock.tuner import layout, outputs

REHEARSE = "flock_rehearse"
_UNSETTLED = (TrialStatus.WAITING, TrialStatus.RUNNING)


class TunerExecutor(Executor):
    """The Tuner's executor. It also runs on the stock Tuner's execution properties alone."""

    def Do(self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties) -> None:
        step = Step("tuner", input_dict, output_dict, exec_properties, self.context)
        user_code.check(step, "tuner_fn")
        decided = layout.decide(exec_properties)
        search = decided.search
        default_state = step.default_state("best_hyperparameters")
        state = State(Location.of(search.directory)) if search.directory else default_state
        launch.check_surroundings(step, decided.backend, state)
        if search.workers_per_trial > 1:
            preflight.check_keras(step, decided.backend)
        examples.check(step)
        # An executor that has been restarted has done it already, and its job is waiting.
        if step.text(REHEARSE) == "true" and all(run.execution != step.execution for run in state.runs()):
            rehearsal.before_search(step, decided.backend, search)
        earlier = [Location.of(artifact.uri) for artifact in input_dict.get("warm_start", [])]
        plan = SearchPlan(
            search=search.to_json(),
            parallel_trials=decided.parallel_trials,
            per_replica=decided.per_replica,
            frozen_after=search.lease_timeout,
            data=examples.fingerprint(step, search.data_version),
            warm_points=[point for place in earlier for point in outputs.read_points(place)],
            pruned_points=[
                p for place in earlier if search.sampler == "auto" for p in outputs.read_pruned_points(place)
            ],
            draws=_draws(state),
            spans=examples.spans(step),
        )
        if search.directory:
            pointer_in(default_state.place).write(notes.Pointer(str(state)))
        tracked = tracking.describe(step, state, plan.draws, search, decided.backend)
        with tracking.tracked(self.listeners_of(step), tracked, lambda: SearchFeed(state), step, state):
            _search(step, decided, state, plan)


def _search(step: Step, decided: layout.Layout, state: State, plan: SearchPlan) -> None:
    best, results = step.output("best_hyperparameters"), step.output("tuner_results")
    with LiveView(state, step.node) as view:
        run, name = launch.Launcher(
            step,
            decided.backend,
            state,
            decided.shape(step.title),
            plan,
            has_outputs=lambda: outputs.exist(best, results),
            run_here=_search_here,
            show_progress=view.show,
            progress=_progress,
            is_overspent=lambda run: cost.spent_before_last_job(run) >= (decided.search.max_cost or math.inf),
        ).run()
    result = run.search_result.read()
    step.record({"job_name": name, **({"best_score": result.best_score} if result else {})})
    if result is None or result.has_journal:
        # The workers are gone by now, so none of this is billed.
        _describe(step, view, run)
    else:
        with contextlib.suppress(OSError):
            step.record_cost(cost.of(run, None))


def _draws(state: State) -> str:
    """A resumed search must split its data as it did before."""
    for run in reversed(state.runs()):
        if (earlier := run.invocation.read()) and isinstance(earlier.plan, SearchPlan):
            return earlier.plan.draws
    return secrets.token_hex(8)


def _progress(run: Run) -> int:
    """The checkpoints and results that this run has added to the journal."""
    count, is_ours = 0, False
    for event in journal.Reader(run.state.journal).read().events:
        if isinstance(event, events.Opened):
            is_ours = event.run == run.name
        is_result = isinstance(event, events.Finished) and (event.outcome.is_scored or not event.retry)
        count += is_ours and (is_result or isinstance(event, events.Saved))
    return count


def _search_here(context: Context[SearchPlan]) -> None:
    from tfx_flock.tuner import in_process

    in_process.search(context)


def _describe(step: Step, view: LiveView, run: Run) -> None:
    """Adds the extras to the outputs. The results are safe already, so no extra may fail the step."""
    results = step.output("tuner_results")

    def draw(ledger: Ledger) -> None:
        from tfx_flock.report import page

        found = sources.Found(step.title, ledger, cost.note_in(results).read())
        (results / "report.html").write(page.render(found).encode())
        step.say(f"report: {results / 'report.html'}")

    def log_hparams(ledger: Ledger) -> None:
        from tfx_flock.report import hparams

        hparams.write(ledger, results / "tensorboard")

    def record(ledger: Ledger) -> None:
        counts = {f"trials_{status.value}": ledger.counts[status] for status in TrialStatus if status not in _UNSETTLED}
        step.record({"objective": ledger.objective.name, "trials": len(ledger.trials), **counts})
        step.record(
            {"worker_hours": ledger.worker_hours(), "end_reason": ledger.ended.reason.value if ledger.ended else ""}
        )
        for winner in ledger.standings[:1]:
            interval = {"mean": winner.mean, "low": winner.low, "high": winner.high}
            step.record({f"confirmed_{name}": value for name, value in interval.items() if value is not None})
        pointer_in(results).write(notes.Pointer(str(run.state)))
        step.record_cost(spent := cost.of(run, ledger))
        if spent:
            cost.note_in(results).write(spent)

    for what, add in (("properties", record), ("report", draw), ("TensorBoard logs", log_hparams)):
        try:
            add(view.ledger())
        except Exception as error:
            step.say(f"WARNING: the search succeeded, but its {what} could not be written: {error!r}")
            if isinstance(error, Unavailable):
                return
