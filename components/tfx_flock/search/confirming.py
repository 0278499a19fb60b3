"""Runs a search's finalists again, as the best of many noisy scores is mostly luck."""

from __future__ import annotations

import dataclasses
import math
import statistics

from tfx_flock.search.events import Outcome, Proposed, Standing, TrialStatus
from tfx_flock.search.ledger import Ledger, Trial
from tfx_flock.search.space import Values

FINALISTS = 3
_CONFIDENCE = 0.95


def most_runs(ledger: Ledger, times: int) -> int:
    return (FINALISTS + bool(ledger.incumbent)) * times


def missing_runs(ledger: Ledger, times: int) -> list[Proposed]:
    """Round by round, so that a search that is cut short has as many of each."""
    finalists = _finalists(ledger)
    wanted = ((trial, f"{trial.id}-again-{number}") for number in range(1, times + 1) for trial in finalists)
    return [
        Proposed(trial=name, values=_from_scratch(trial) | full_budget(ledger), repeats=trial.id)
        for trial, name in wanted
        if name not in ledger.repeats
    ]


def round_of(trial_id: str) -> int:
    """From 1 for a further run of a finalist, and 0 for any other trial."""
    _, mark, number = trial_id.rpartition("-again-")
    return int(number) if mark else 0


def standings(ledger: Ledger) -> list[Standing]:
    """The winner's first. A finalist's first score is left out, as it is what made it one. Empty if too few ran."""
    found = [_standing(ledger, trial) for trial in _finalists(ledger)]
    if not any(each.scores for each in found) or not all(each.scores or each.failures for each in found):
        return []
    sign = -1 if ledger.objective.direction == "max" else 1
    found.sort(key=lambda each: (each.failures, sign * (each.mean or 0.0)))
    found = list(map(_with_interval, found))
    incumbent = next((each for each in found if each.is_incumbent), None)
    if incumbent and not _beats(found[0], incumbent, found):
        found.sort(key=lambda each: each is not incumbent)
    return found


def full_budget(ledger: Ledger) -> Values:
    """Hyperband scores trials after different numbers of epochs, and finalists must meet on the same."""
    epochs = [each for trial in _finalists(ledger) if isinstance(each := trial.values.get("tuner/epochs"), int)]
    return {"tuner/epochs": max(epochs), "tuner/initial_epoch": 0} if epochs else {}


def account(ledger: Ledger) -> str:
    if not ledger.standings:
        return "WARNING: the search ended before each finalist had run again, so its best score is not confirmed."
    winner = ledger.standings[0]
    interval = "" if winner.low is None else f" (95% interval {winner.low:.5g} to {winner.high:.5g})"
    text = f"trial {winner.trial} wins: {len(winner.scores)} more runs had a mean of {winner.mean or 0:.5g}{interval}"
    if winner.is_incumbent:
        text += ". It won the warm_start search too, and no other has really beaten it"
    if all(len(set(each.scores)) == 1 < len(each.scores) for each in ledger.standings):
        text += ". WARNING: each finalist scored the same every time. Is every seed fixed by a `seed=` argument?"
    return text


def _finalists(ledger: Ledger) -> list[Trial]:
    return [trial for place, trial in enumerate(ledger.completed) if place < FINALISTS or trial is ledger.incumbent]


def _from_scratch(trial: Trial) -> Values:
    """Hyperband's later rounds go on from another trial's weights."""
    return {name: value for name, value in trial.values.items() if name != "tuner/trial_id"}


def _standing(ledger: Ledger, finalist: Trial) -> Standing:
    runs = [trial for trial in ledger.repeats.values() if trial.repeats == finalist.id and trial.is_settled]
    scores = [trial.score or 0.0 for trial in runs if trial.status is TrialStatus.COMPLETED]
    # A machine that went away says nothing of the point.
    failures = sum(
        trial.status is not TrialStatus.COMPLETED and trial.attempts[-1].outcome is not Outcome.LOST for trial in runs
    )
    mean = statistics.fmean(scores) if scores else None
    return Standing(finalist.id, scores, failures, mean, is_incumbent=finalist is ledger.incumbent)


def _reach(found: list[Standing]) -> float | None:
    """Half the interval of a single run. From these finalists' spreads, pooled."""
    from scipy import stats

    if not (freedom := sum(len(each.scores) - 1 for each in found if each.scores)):
        return None
    squares = sum((score - (each.mean or 0.0)) ** 2 for each in found for score in each.scores)
    return float(stats.t.ppf((1 + _CONFIDENCE) / 2, freedom)) * math.sqrt(squares / freedom)


def _with_interval(standing: Standing) -> Standing:
    if standing.mean is None or (reach := _reach([standing])) is None:
        return standing
    half = reach / math.sqrt(len(standing.scores))
    return dataclasses.replace(standing, low=standing.mean - half, high=standing.mean + half)


def _beats(first: Standing, incumbent: Standing, finalists: list[Standing]) -> bool:
    """Pooling makes up for few runs, but one wild finalist, even the incumbent, must not hide a plain difference."""
    if first.failures < incumbent.failures or first.mean is None or incumbent.mean is None:
        return True
    reach = min((each for each in (_reach(finalists), _reach([first])) if each is not None), default=math.inf)
    return abs(first.mean - incumbent.mean) > reach * math.sqrt(1 / len(first.scores) + 1 / len(incumbent.scores))
