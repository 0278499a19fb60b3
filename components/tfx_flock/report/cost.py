"""What one job has held, from leaving its queue to its end, whether or not its machines were busy."""

from __future__ import annotations

import time
from dataclasses import dataclass

from tfx_flock.search.ledger import Ledger
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Note
from tfx_flock.storage.run import Run
from tfx_flock.storage.signals import Signal

_SHUTDOWN_SECONDS = 60


@dataclass(frozen=True)
class Cost:
    """The machine time and money of one job."""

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


def note_in(results: Location) -> Note[Cost]:
    return Note(results / "cost.json", Cost)


def ended_at(run: Run) -> float | None:
    """An executor that comes back late closes a job long after it has finished."""
    closed, finished = run.closed.read(), run.time_of(Signal.FINISHED)
    if closed is None or closed.outcome == "abandoned":
        return finished
    return closed.time if finished is None else min(closed.time, finished + _SHUTDOWN_SECONDS)


def of(run: Run, ledger: Ledger | None, is_running: bool = False) -> Cost | None:
    """None if the job's machines or its end were not recorded."""
    job, began, ended = run.submitted.read(), run.billed_since(), time.time() if is_running else ended_at(run)
    if not (job and job.machines and began and ended):
        return None
    seconds = max(ended - began, 1e-3)
    trained = run.seconds_trained() if ledger is None else _seconds_in_trials(ledger, run, ended)
    return Cost(
        {name: count * seconds / 3600 for name, count in job.machines.items()},
        min(1.0, trained / seconds),
        None if job.hourly_cost is None else job.hourly_cost * seconds / 3600,
    )


def _seconds_in_trials(ledger: Ledger, run: Run, now: float) -> float:
    """For each worker."""
    if ledger.opened.run != run.name:
        return 0.0
    attempts = (attempt for trial in ledger.trials_and_repeats() for attempt in trial.attempts)
    spans = ((attempt.ended or now) - attempt.started for attempt in attempts if attempt.started >= ledger.run_started)
    return sum(spans) / ledger.opened.workers


def _rounded(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 0.1 else f"{amount:.2g}"
