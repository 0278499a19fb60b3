"""The Tuner's outputs, in the stock formats."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfx_flock import jsonable
from tfx_flock.errors import DataError
from tfx_flock.jsonable import JsonObject
from tfx_flock.runtime.program import Context
from tfx_flock.search.ledger import Ledger
from tfx_flock.search.space import Values
from tfx_flock.storage import notes
from tfx_flock.storage.invocation import SearchPlan
from tfx_flock.storage.location import Location
from tfx_flock.storage.signals import Signal

if TYPE_CHECKING:
    from keras_tuner.engine.trial import Trial

BEST = "best_hyperparameters.txt"
RESULTS = "tuner_results.json"
PARETO = "pareto_front.json"
MAX_WARM_POINTS = 10_000


def publish(
    context: Context[SearchPlan], ranked: list[Trial], chosen: JsonObject | None, ledger: Ledger | None
) -> None:
    """Writes the outputs, and finishes the job.

    Args:
        ranked: keras-tuner's completed trials, best first.
        chosen: the config of the best hyperparameters, if not the first trial's.
    """
    artifacts = context.outputs()
    best, results = (Location.of(artifacts[key][0].uri) for key in ("best_hyperparameters", "tuner_results"))
    # As in stock TFX, a hyperparameter called `score` takes that column.
    rows = [{"trial_id": trial.trial_id, "score": trial.score, **trial.hyperparameters.values} for trial in ranked]
    (results / RESULTS).write_json(jsonable.plain(rows))
    if ledger and len(ledger.objective.parts) > 1:
        front = [{"trial_id": t.id, "objectives": t.objectives, "values": t.values} for t in ledger.pareto_front()]
        (results / PARETO).write_json({"version": 1, "directions": ledger.objective.parts, "trials": front})
    (best / BEST).delete_partials()  # A killed coordinator may have left one, and the Trainer refuses a second file.
    (best / BEST).write_json(chosen or jsonable.plain(ranked[0].hyperparameters.get_config()))
    context.run.search_result.write(notes.SearchResult(float(ranked[0].score), has_journal=ledger is not None))
    context.run.signal(Signal.FINISHED)


def exist(best: Location, results: Location) -> bool:
    return BEST in best.names() and RESULTS in results.names()


def read_points(results: Location) -> list[Values]:
    """The points of an earlier search, ours or the stock Tuner's, best first."""
    file = results / RESULTS
    try:
        rows = jsonable.load(list[JsonObject], file.read_json())
    except (FileNotFoundError, ValueError) as error:
        problem = f"cannot read {file} as a list of trials ({type(error).__name__})"
        raise DataError(f"warm_start: {problem}. Give a Tuner's `tuner_results`.") from None
    return [{k: v for k, v in row.items() if not k.startswith("tuner/")} for row in rows[:MAX_WARM_POINTS]]
