"""The Tuner's outputs, in the stock formats."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfx_flock import jsonable
from tfx_flock.errors import DataError
from tfx_flock.jsonable import JsonObject
from tfx_flock.report import axes, record, sources
from tfx_flock.report.sources import RESULTS
from tfx_flock.runtime.program import Context
from tfx_flock.search import confirming
from tfx_flock.search.events import Event, TrialStatus
from tfx_flock.search.ledger import Ledger
from tfx_flock.search.space import Values, without_bookkeeping
from tfx_flock.storage import notes
from tfx_flock.storage.invocation import SearchPlan
from tfx_flock.storage.location import Location
from tfx_flock.storage.signals import Signal
from tfx_flock.tuner import best_models

if TYPE_CHECKING:
    from keras_tuner.engine.trial import Trial

BEST = "best_hyperparameters.txt"
PARETO = "pareto_front.json"
CONFIRMATION = "confirmation.json"
MAX_WARM_POINTS = 10_000


def publish_extras(context: Context[SearchPlan], ranked: list[Trial], ledger: Ledger, history: list[Event]) -> None:
    """What only a search with a journal has. It comes first, as `publish` finishes the job."""
    results, run = Location.of(context.outputs()["tuner_results"][0].uri), context.run
    record.write(results, context.invocation.title, history)
    if len(ledger.objective.parts) > 1:
        front = [{"trial_id": t.id, "objectives": t.objectives, "values": t.values} for t in ledger.pareto_front()]
        (results / PARETO).write_json({"version": 1, "directions": ledger.objective.parts, "trials": front})
    if ledger.standings:
        (results / CONFIRMATION).write_json({"version": 1, "finalists": list(map(jsonable.dump, ledger.standings))})
    if context.plan.settings.confirm:
        run.say(confirming.account(ledger))
    if trial := ledger.unfinished:
        run.say(
            f"trial {trial.id} is published UNFINISHED: after {max(trial.curve)} epochs it was ahead of all others."
        )
    if count := context.plan.settings.keep_best:
        leads = {trial.id: trial.lead.weights for trial in ledger.waiting.values() if trial.lead}
        files = {trial: run.state.trial_files / name for trial, name in (ledger.weights | leads).items()}
        # An unfinished trial's directory is from some moment in its middle.
        packed = {trial.id: trial.checkpoint for trial in ledger.completed if trial.checkpoint}
        directories = {trial: run.state.trial_files / name for trial, name in packed.items()}
        if missing := best_models.publish(results, ranked[:count], files, directories):
            hint = " They may be from a run with a smaller keep_best." if ledger.pauses else ""
            run.say(f"WARNING: these trials are among the best, but have no weights: {', '.join(missing)}.{hint}")


def publish(context: Context[SearchPlan], ranked: list[Trial], chosen: JsonObject | None, has_journal: bool) -> None:
    """Writes the outputs, and finishes the job.

    Args:
        ranked: keras-tuner's completed trials, best first. One that was stopped may come before them.
        chosen: the config of the best hyperparameters, if not the first trial's.
    """
    artifacts = context.outputs()
    best, results = (Location.of(artifacts[key][0].uri) for key in ("best_hyperparameters", "tuner_results"))
    # As in stock TFX, a hyperparameter called `score` takes that column.
    rows = [{"trial_id": trial.trial_id, "score": trial.score, **trial.hyperparameters.values} for trial in ranked]
    if ranked[0].status == "STOPPED":
        rows[0][sources.UNFINISHED] = True
    (results / RESULTS).write_json(jsonable.plain(rows))
    (best / BEST).delete_partials()  # A killed coordinator may have left one, and the Trainer refuses a second file.
    (best / BEST).write_json(chosen or jsonable.plain(ranked[0].hyperparameters.get_config()))
    context.run.search_result.write(notes.SearchResult(float(ranked[0].score), has_journal, results.uri))
    context.run.signal(Signal.FINISHED)


def exist(best: Location, results: Location) -> bool:
    return BEST in best.names() and RESULTS in results.names()


def read_points(results: Location) -> list[Values]:
    """The points of an earlier search, ours or the stock Tuner's, best first."""
    try:
        return _points(sources.rows_of(results))
    except DataError as error:
        raise DataError(f"warm_start: {error}") from None


def read_pruned_points(results: Location) -> list[Values]:
    if record.NAME not in results.names():
        return []
    trials = axes.standings(record.read(results)[1])
    return _points([trial.values for trial in trials if trial.status is TrialStatus.PRUNED])


def _points(rows: list[JsonObject]) -> list[Values]:
    return [without_bookkeeping(row) for row in rows[:MAX_WARM_POINTS]]
