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
    places, cost = max(search.keep_best or 0, FINALISTS if search.confirm else 0), ledger.objective.cost
    if len(ledger.completed) < places:
        return True
    last = ledger.completed[places - 1]
    return (cost(score), trial.number) <= (cost(last.score or 0.0), last.number)


def has_taken_lead(ledger: Ledger, trial: Trial) -> bool:
    """Whether this running trial would be published if the search ended now, once it had stored its weights."""
    if trial.peak is None or trial.repeats or not (ledger.opened.keeps_weights and ledger.may_publish_unfinished):
        return False
    if ledger.leader and not ledger.objective.is_better(trial.peak, ledger.leader.score or 0.0):
        return False
    ahead = ledger.front_runner()
    return ahead is None or ledger.objective.is_better(trial.peak, ahead[1])


def displaced(ledger: Ledger, search: Search) -> list[str]:
    settled = (trial for name in ledger.weights if (trial := ledger[name]).is_settled)
    return [
        trial.id
        for trial in settled
        if trial.status is not TrialStatus.COMPLETED or not is_among_best(ledger, search, trial, trial.score or 0.0)
    ]
