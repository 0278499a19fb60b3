"""A search's trials as rows."""

from __future__ import annotations

import os
from datetime import datetime, timezone
from typing import TYPE_CHECKING

from tfx_flock.report import states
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
        "seconds": sum(attempt.ended - attempt.started for attempt in trial.attempts if attempt.ended),
        "error": last_error(trial),
    }


def last_error(trial: Trial) -> str | None:
    return next((attempt.message for attempt in reversed(trial.attempts) if attempt.message), None)


def load_search(uri: str | os.PathLike[str]) -> pd.DataFrame:
    """The trials of a running, finished or failed search, one row each, in the order they were proposed.

    The columns are `trial_id`, `status`, `score`, `best_step`, `attempts`, `worker`, `started`, `ended`,
    `seconds` and `error`, then `params.NAME` for each hyperparameter and `objectives.NAME` for each objective.

    Args:
        uri: a state directory, a `tuner_results` artifact, or a pipeline root, whose latest search is read.
    """
    import pandas as pd

    ledger = states.latest_search(uri)[1]
    trials = list(ledger.trials.values())
    frame = pd.DataFrame([row(trial) for trial in trials], columns=_COLUMNS).astype({"score": float})
    for column in ("started", "ended"):
        # pandas 1.5 warns when it is given seconds with gaps.
        moments = [None if pd.isna(at) else datetime.fromtimestamp(at, timezone.utc) for at in frame[column]]
        frame[column] = pd.to_datetime(moments, utc=True)
    extra = {}
    for name in parameter_names(ledger):
        values = [trial.values.get(name) for trial in trials]
        # pandas would turn whole numbers into floats where a condition leaves gaps.
        is_whole = {type(value) for value in values} == {int, type(None)}
        extra[f"params.{name}"] = pd.array(values, dtype="Int64") if is_whole else values
    for name in ledger.objective.parts:
        extra[f"objectives.{name}"] = [trial.objectives.get(name, float("nan")) for trial in trials]
    return pd.concat([frame, pd.DataFrame(extra)], axis=1)
