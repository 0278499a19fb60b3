"""Which trials may still be among those whose weights `Search(keep_best=...)` publishes."""

from __future__ import annotations

from tfx_flock.search.confirming import FINALISTS
from tfx_flock.search.events import TrialStatus
from tfx_flock.search.ledger import Ledger, Trial
from tfx_flock.settings.work import Search


def is_among_best(ledger: Ledger, search: Search, trial: Trial, score: float) -> bool:
    """Of equal scores, the earlier trial's ranks first."""
    if search.confirm and trial is ledger.incumbent:
        return True
    is_better = ledger.objective.is_better
    completed = (other for other in ledger.trials.values() if other.status is TrialStatus.COMPLETED)
    ahead = sum(
        is_better(other.score or 0.0, score) or (other.score == score and other.number < trial.number)
        for other in completed
    )
    return ahead < max(search.keep_best or 0, FINALISTS if search.confirm else 0)


def displaced(ledger: Ledger, search: Search) -> list[str]:
    settled = (trial for name in ledger.weights if (trial := ledger[name]).is_settled)
    return [
        trial.id
        for trial in settled
        if trial.status is not TrialStatus.COMPLETED or not is_among_best(ledger, search, trial, trial.score or 0.0)
    ]
