"""The Tuner's outputs, in the stock formats."""

from __future__ import annotations

import json
from typing import Any

from tfx_flock.errors import DataError
from tfx_flock.oracles import space
from tfx_flock.search.ledger import Ledger, Values
from tfx_flock.steps.task import Task
from tfx_flock.storage import Location

BEST = "best_hyperparameters.txt"
RESULTS = "tuner_results.json"
PARETO = "pareto_front.json"
MAX_WARM_POINTS = 10_000


def publish(task: Task, ranked: list[Any], chosen: dict[str, Any] | None, ledger: Ledger | None) -> None:
    """Writes the outputs, and finishes the job.

    Args:
        ranked: keras-tuner's completed trials, best first.
        chosen: the config of the best hyperparameters, if not the first trial's.
    """
    artifacts = task.artifacts()[1]
    best, results = (Location.of(artifacts[key][0].uri) for key in ("best_hyperparameters", "tuner_results"))
    # As in stock TFX, a hyperparameter called `score` takes that column.
    rows = [{"trial_id": trial.trial_id, "score": trial.score, **trial.hyperparameters.values} for trial in ranked]
    (results / RESULTS).write_json(space.plain(rows))
    if ledger and len(ledger.objective["parts"]) > 1:
        front = [{"trial_id": t.id, "objectives": t.objectives, "values": t.values} for t in ledger.pareto_front()]
        (results / PARETO).write_json({"version": 1, "directions": ledger.objective["parts"], "trials": front})
    (best / BEST).delete_partials()  # A killed chief may have left one, and the Trainer refuses a second file.
    (best / BEST).write_json(space.plain(chosen or ranked[0].hyperparameters.get_config()))
    task.run.note("result", {"best_score": float(ranked[0].score), "has_journal": ledger is not None})
    task.run.signal("finished")


def exist(best: Location, results: Location) -> bool:
    return BEST in best.names() and RESULTS in results.names()


def read_rows(results: Location) -> list[dict[str, Any]]:
    file = results / RESULTS
    try:
        rows = json.loads(file.read())
    except (FileNotFoundError, ValueError) as error:
        raise DataError(f"warm_start: cannot read {file} ({error!r}). Give a Tuner's `tuner_results`.") from None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise DataError(f"warm_start: {file} is not a list of trials. Give a Tuner's `tuner_results`.")
    return rows


def read_points(results: Location) -> list[Values]:
    """The points of an earlier search, ours or the stock Tuner's, best first."""
    rows = read_rows(results)[:MAX_WARM_POINTS]
    return [{name: value for name, value in row.items() if not name.startswith("tuner/")} for row in rows]
