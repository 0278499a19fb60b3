"""A search's trials as rows."""

from __future__ import annotations

import math
from datetime import datetime, timezone
from typing import TYPE_CHECKING

from tfx_flock.jsonable import Json, JsonObject
from tfx_flock.report import metrics, sources
from tfx_flock.search.events import TrialStatus
from tfx_flock.search.ledger import Ledger, Trial
from tfx_flock.search.messages import slot_of

if TYPE_CHECKING:
    import pandas as pd

Cell = str | float | None

_COLUMNS = ("trial_id", "status", "score", "best_step", "attempts", "worker", "started", "ended", "seconds", "error")


def parameter_names(ledger: Ledger) -> list[str]:
    """In the order of their declaration, then any that only the oracle sets."""
    tried = {name: None for trial in ledger.trials.values() for name in trial.values}
    return list({**{entry.name: None for entry in ledger.space}, **tried})


def cell(trial: Trial, name: str) -> Cell:
    """A value as one scalar, although a user's own oracle may propose lists. None where it is inactive."""
    value = trial.values.get(name)
    return str(value) if isinstance(value, list | dict) else value


def row(trial: Trial) -> dict[str, Cell]:
    last = trial.attempts[-1] if trial.attempts else None
    return {
        "trial_id": trial.id,
        "status": trial.status.value,
        "score": trial.score,
        "best_step": trial.best_step,
        "attempts": len(trial.attempts),
        "worker": slot_of(last.worker) if last else None,
        "started": trial.attempts[0].started if trial.attempts else None,
        "ended": last.ended if last and trial.is_settled else None,
        "seconds": trial.seconds,
        "error": last_error(trial),
    }


def last_error(trial: Trial) -> str | None:
    attempts = trial.attempts[:-1] if trial.status is TrialStatus.UNFINISHED else trial.attempts
    return next((attempt.message for attempt in reversed(attempts) if attempt.message), None)


def load_search(uri: sources.Source) -> pd.DataFrame:
    """The trials of a running, finished or failed search, one row each, in the order they were proposed.

    The columns are `trial_id`, `status`, `score`, `best_step`, `attempts`, `worker`, `started`, `ended`,
    `seconds` and `error`, then `params.NAME`, `objectives.NAME` and `metrics.NAME`.

    Args:
        uri: `tuner_results`, ours or the stock Tuner's, as a path, an artifact or a channel. Or a state directory,
            or a pipeline root, whose latest search is read.
    """
    import pandas as pd

    try:
        ledger = sources.search(uri).ledger
    except sources.OnlyRows as found:
        return _of_rows(sources.rows_of(found.results))
    trials = list(ledger.trials.values())
    frame = pd.DataFrame([row(trial) for trial in trials], columns=_COLUMNS).astype({"score": float})
    for column in ("started", "ended"):
        # pandas 1.5 warns when it is given seconds with gaps.
        moments = [None if pd.isna(at) else datetime.fromtimestamp(at, timezone.utc) for at in frame[column]]
        frame[column] = pd.to_datetime(moments, utc=True)
    extra = {
        f"params.{name}": _column([trial.values.get(name) for trial in trials]) for name in parameter_names(ledger)
    }
    for name in ledger.objective.parts:
        extra[f"objectives.{name}"] = [trial.objectives.get(name, math.nan) for trial in trials]
    measured = [metrics.at_best(trial, ledger.objective) for trial in trials]
    for name in metrics.names(measured, ledger.objective):
        extra[f"metrics.{name}"] = [each.get(name, math.nan) for each in measured]
    for name in ("mean", "low", "high") if ledger.standings else ():
        found_by_trial = {standing.trial: getattr(standing, name) for standing in ledger.standings}
        extra[f"confirmed.{name}"] = pd.Series([found_by_trial.get(trial.id) for trial in trials], dtype=float)
    return pd.concat([frame, pd.DataFrame(extra)], axis=1)


def load_curves(uri: sources.Source) -> pd.DataFrame:
    """Every metric after each epoch, as a long table: `trial_id`, `metric`, `step` and `value`.

    Args:
        uri: as for `load_search`.
    """
    import pandas as pd

    ledger = sources.search(uri).ledger
    rows = (
        (trial.id, name, step, value)
        for trial in ledger.trials.values()
        for name, curve in metrics.curves(trial, ledger.objective).items()
        for step, value in curve.items()
    )
    return pd.DataFrame(rows, columns=["trial_id", "metric", "step", "value"]).astype({"step": int, "value": float})


def _of_rows(rows: list[JsonObject]) -> pd.DataFrame:
    """The stock Tuner lists only completed trials."""
    import pandas as pd

    rows = sorted(rows, key=lambda row: (len(name := str(row.get("trial_id"))), name))
    frame = pd.DataFrame(rows, columns=["trial_id", "score"]).reindex(columns=_COLUMNS)
    frame["status"] = ["unfinished" if row.get(sources.UNFINISHED) else "completed" for row in rows]
    names = dict.fromkeys(name for row in rows for name in row if name not in ("trial_id", "score", sources.UNFINISHED))
    return frame.assign(**{f"params.{name}": _column([row.get(name) for row in rows]) for name in names})


def _column(values: list[Json]) -> object:
    """pandas would turn whole numbers into floats where a condition leaves gaps."""
    import pandas as pd

    return pd.array(values, dtype="Int64") if {type(value) for value in values} == {int, type(None)} else values
