"""What the jobs of a run have held, each from leaving its queue to its end, whether or not its machines were busy."""

from __future__ import annotations

import bisect
import math
import time
from collections import defaultdict
from dataclasses import dataclass

from tfx_flock.search.ledger import Ledger
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Note, Submitted
from tfx_flock.storage.run import Run
from tfx_flock.storage.signals import Signal

_SHUTDOWN_SECONDS = 60


@dataclass(frozen=True)
class Cost:
    """The machine time and money of one run."""

    machine_hours: dict[str, float]
    """By machine type."""
    training_share: float
    money: float | None

    @property
    def properties(self) -> dict[str, float]:
        return {
            "machine_hours": sum(self.machine_hours.values()),
            **{f"machine_hours/{name}": hours for name, hours in self.machine_hours.items()},
            "training_share": self.training_share,
            **({} if self.money is None else {"cost": self.money}),
        }

    def __str__(self) -> str:
        held = ", ".join(f"{_rounded(hours)} machine-hours of {name}" for name, hours in self.machine_hours.items())
        money = "" if self.money is None else f"; cost {_rounded(self.money)}"
        return f"{held}; {self.training_share:.0%} spent training{money}"


@dataclass(frozen=True)
class _Bill:
    """The time for which one job has held its machines."""

    job: Submitted
    began: float
    ended: float

    @property
    def seconds(self) -> float:
        return max(self.ended - self.began, 0.0)

    @property
    def money(self) -> float:
        return (self.job.hourly_cost or 0) * self.seconds / 3600


def note_in(results: Location) -> Note[Cost]:
    return Note(results / "cost.json", Cost)


def ended_at(run: Run) -> float | None:
    """An executor that comes back late closes a job long after it has finished."""
    closed, finished = run.closed.read(), run.time_of(Signal.FINISHED)
    if closed is None or closed.outcome == "abandoned":
        return finished
    return closed.time if finished is None else min(closed.time, finished + _SHUTDOWN_SECONDS)


def of(run: Run, ledger: Ledger | None, is_running: bool = False) -> Cost | None:
    """None if the run's machines or its end were not recorded."""
    ended = time.time() if is_running else ended_at(run)
    if not (ended and (bills := _bills(run, ended))):
        return None
    hours: defaultdict[str, float] = defaultdict(float)
    for bill in bills:
        for name, count in bill.job.machines.items():
            hours[name] += count * bill.seconds / 3600
    trained = run.seconds_trained() if ledger is None else _seconds_in_trials(ledger, run, bills)
    return Cost(
        dict(hours),
        min(1.0, trained / max(sum(bill.seconds for bill in bills), 1e-3)),
        None if bills[0].job.hourly_cost is None else sum(bill.money for bill in bills),
    )


def spent_before_last_job(run: Run) -> float:
    return sum(bill.money for bill in _bills(run, math.inf)[:-1])


def end_of_money(run: Run, max_cost: float | None) -> float:
    """The moment at which the run's latest job will have brought its cost to `max_cost`."""
    if not (max_cost and (bills := _bills(run, math.inf))):
        return math.inf
    left, price = max_cost - sum(bill.money for bill in bills[:-1]), bills[-1].job.hourly_cost
    if not price:
        return math.inf if left > 0 else bills[-1].began
    return bills[-1].began + 3600 * left / price


def _bills(run: Run, ended: float) -> list[_Bill]:
    bills = []
    for submission in run.submissions():
        if (job := submission.submitted.read()) and job.machines:
            queued, lost = submission.queued.read(), submission.lost.read()
            # As if all the time in a queue had come first.
            bills.append(_Bill(job, job.time + (queued.seconds if queued else 0), lost.billed_until if lost else ended))
    return bills


def _seconds_in_trials(ledger: Ledger, run: Run, bills: list[_Bill]) -> float:
    """For each worker. An attempt that is lost with its job ends only in the next, and the gap does not count."""
    if ledger.opened.run != run.name:
        return 0.0
    attempts = (attempt for trial in ledger.trials_and_repeats() for attempt in trial.attempts)
    starts, seconds = [bill.job.time for bill in bills], 0.0
    for attempt in (attempt for attempt in attempts if attempt.started >= ledger.run_started):
        bill = bills[max(0, bisect.bisect(starts, attempt.started) - 1)]
        seconds += max(0.0, min(attempt.ended or math.inf, bill.ended) - attempt.started)
    return seconds / ledger.opened.workers


def _rounded(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 0.1 else f"{amount:.2g}"
