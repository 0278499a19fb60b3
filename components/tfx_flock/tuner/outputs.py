"""The Tuner's outputs, in the stock formats."""

from __future__ import annotations

import json
from typing import Any

from tfx_flock.errors import DataError
from tfx_flock.oracles import space
from tfx_flock.search.ledger import Ledger, Values
from tfx_flock.storage import Location

BEST = "best_hyperparameters.txt"
RESULTS = "tuner_results.json"
PARETO = "pareto_front.json"
MAX_WARM_POINTS = 10_000


def publish(ranked: list[Any], ledger: Ledger, best: Location, results: Location) -> None:
    """`ranked` holds keras-tuner's completed trials, best first."""
    rows = [{"trial_id": trial.trial_id, "score": trial.score, **trial.hyperparameters.values} for trial in ranked]
    (results / RESULTS).write_json(space.plain(rows))
    if len(ledger.objective["parts"]) > 1:
        front = [{"trial_id": t.id, "objectives": t.objectives, "values": t.values} for t in ledger.pareto_front()]
        (results / PARETO).write_json({"version": 1, "directions": ledger.objective["parts"], "trials": front})
    best.clear()  # The Trainer refuses a second file, such as a killed chief's partial one.
    (best / BEST).write_json(space.plain(ranked[0].hyperparameters.get_config()))


def exist(best: Location, results: Location) -> bool:
    return best.names() == [BEST] and RESULTS in results.names()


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
    return [
        {
            name: value
            for name, value in row.items()
            if name not in ("trial_id", "score") and not name.startswith("tuner/")
        }
        for row in read_rows(results)[:MAX_WARM_POINTS]
    ]
