"""Where a search stands, in a few numbers."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field

from tfx_flock.search.events import Direction, EndReason, Standing, TrialStatus
from tfx_flock.search.ledger import Ledger
from tfx_flock.search.space import Values

_REASONS = {
    EndReason.COMPLETED: "the oracle had nothing left to try",
    EndReason.TIMEOUT: "its time budget ran out",
    EndReason.TARGET_SCORE: "a trial reached the target score",
    EndReason.MAX_FAILED_TRIALS: "too many trials failed",
    EndReason.CONSECUTIVE_FAILURES: "too many trials in a row raised",
    EndReason.PATIENCE: "it had gone too long with no gain",
    EndReason.BUDGET: "it had done its budget of work",
    EndReason.MAX_COST: "its money ran out",
    EndReason.STOPPED: "it was stopped by hand",
    EndReason.NO_WORKERS: "no worker asked for a trial",
    EndReason.CHANGED_SPACE: "its search space had changed",
}


@dataclass(frozen=True)
class Best:
    """The best trial so far."""

    trial_id: str
    score: float | None
    values: Values
    is_unfinished: bool = False


@dataclass
class Summary:
    """The progress of a search."""

    objective: str
    direction: Direction
    trials: dict[str, int]
    """By status."""
    max_trials: int | None
    best: Best | None
    workers: int
    busy_workers: int
    worker_hours: float
    seconds_left: float | None
    end_reason: EndReason | None
    confirmation: list[Standing] = field(default_factory=list)
    can_stop: bool = False
    """Whether it would have a trial to publish if it were stopped now."""

    @property
    def done(self) -> int:
        return sum(count for status, count in self.trials.items() if status not in ("waiting", "running", "unfinished"))

    @property
    def ending(self) -> str | None:
        if self.end_reason is EndReason.COMPLETED and self.done == self.max_trials:
            return "it reached max_trials"
        return self.end_reason and _REASONS[self.end_reason]

    def __str__(self) -> str:
        counts, total = self.trials, f"/{self.max_trials}" if self.max_trials else ""
        shown = [name for name in ("running", "pruned", "diverged", "failed", "stopped") if counts[name]]
        parts = [f"{self.done}{total} trials done" + "".join(f", {counts[name]} {name}" for name in shown)]
        if self.best:
            parts.append(f"best {self.objective} {self.best.score:.5g}" + " (unfinished)" * self.best.is_unfinished)
        parts.append(f"ended: {self.ending}" if self.ending else f"{self.busy_workers}/{self.workers} workers busy")
        if self.seconds_left is not None:
            parts.append(f"about {duration(self.seconds_left)} left")
        return " | ".join(parts)


def summarise(ledger: Ledger, now: float) -> Summary:
    best = ledger.best
    return Summary(
        objective=ledger.objective.name,
        direction=ledger.objective.direction,
        trials={status.value: ledger.counts[status] for status in TrialStatus},
        max_trials=_max_trials(ledger),
        best=Best(best.id, best.score, best.values, best is ledger.unfinished) if best else None,
        workers=ledger.opened.workers,
        busy_workers=len(ledger.leases),
        worker_hours=ledger.worker_hours(),
        seconds_left=None if ledger.ended else _seconds_left(ledger, now),
        end_reason=ledger.ended.reason if ledger.ended else None,
        confirmation=ledger.standings,
        can_stop=bool(best or ledger.front_runner()),
    )


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def strict_json(value: object) -> object:
    """JSON proper has no NaN or infinity, so they become text."""
    if dataclasses.is_dataclass(value):
        return {each.name: strict_json(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: strict_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(entry) for entry in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _seconds_left(ledger: Ledger, now: float) -> float | None:
    estimates = []
    if timeout := ledger.limit("timeout"):
        estimates.append(ledger.run_started + timeout - now)
    if (budget := ledger.limit("budget")) and ledger.leader:
        estimates.append((budget - ledger.work()) * ledger.full_trial_seconds / ledger.opened.workers)
    settled = [trial.attempts[-1] for trial in ledger.trials.values() if trial.is_settled]
    if settled and (limit := _max_trials(ledger)):
        each = sum((attempt.ended or 0) - attempt.started for attempt in settled) / len(settled)
        under_way = sum(min(each, now - trial.attempts[-1].started) for trial in ledger.leases.values())
        remaining = limit - len(settled)
        estimates.append((remaining * each - under_way) / max(1, min(remaining, ledger.opened.workers)))
    return max(0.0, min(estimates)) if estimates else None


def _max_trials(ledger: Ledger) -> int | None:
    """keras-tuner takes any number for `max_trials`, infinity included."""
    given = ledger.limit("max_trials")
    return math.ceil(given) if given and math.isfinite(given) else None
