"""The state of a search: a fold over its journal's events, and nothing else."""

from __future__ import annotations

import bisect
import enum
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tfx_flock.search.journal import Event

Values = dict[str, Any]
Space = list[dict[str, Any]]
"""Hyperparameters in keras-tuner's config form, in the order of their declaration."""


class TrialStatus(str, enum.Enum):
    WAITING = "waiting"
    RUNNING = "running"
    COMPLETED = "completed"
    PRUNED = "pruned"
    DIVERGED = "diverged"
    FAILED = "failed"


@dataclass(slots=True)
class Attempt:
    worker: str
    started: float
    ended: float | None = None
    outcome: str | None = None
    message: str | None = None


@dataclass(slots=True)
class Trial:
    id: str
    number: int
    """Its place in the order of proposal, from 0."""
    values: Values
    space_size: int
    """How much of the search's space was known when the trial was proposed."""
    status: TrialStatus = TrialStatus.WAITING
    attempts: list[Attempt] = field(default_factory=list)
    curve: dict[int, float] = field(default_factory=dict)
    checkpoint: str | None = None
    result: Event | None = None
    """The `finished` event of the last attempt, once there will be no other."""
    score: float | None = None
    best_step: int | None = None
    objectives: dict[str, float] = field(default_factory=dict)

    @property
    def message(self) -> str | None:
        return self.attempts[-1].message if self.attempts else None

    @property
    def is_settled(self) -> bool:
        return self.status not in (TrialStatus.WAITING, TrialStatus.RUNNING)

    def count(self, outcome: str) -> int:
        return sum(attempt.outcome == outcome for attempt in self.attempts)


class Ledger:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.opened: Event = {}
        """The latest `opened` event: the run, the search's signature and its size."""
        self.ended: Event | None = None
        self.first_time = self.run_started = self.last_time = 0.0
        self.pauses: list[tuple[float, float]] = []
        """When each later run began, and how long after the one before it."""
        self.space: Space = []
        self.trials: dict[str, Trial] = {}
        self.counts: Counter[TrialStatus] = Counter()
        self.best: Trial | None = None
        # Dicts serve as ordered sets.
        self.waiting: dict[str, Trial] = {}
        self.unsettled: dict[str, Trial] = {}
        self.leases: dict[str, Trial] = {}
        """The trial that each worker holds."""
        self.run_failures: list[Trial] = []
        """The trials that have failed in this run, in the order of proposal."""
        self._proposed: list[Trial] = []
        self.last_failure: Trial | None = None
        for event in events:
            self.apply(event)

    @property
    def objective(self) -> dict[str, Any]:
        """`name`, `direction`, and `parts`: the direction of each metric that it is made of."""
        objective: dict[str, Any] = self.opened["signature"]["objective"]
        return objective

    def is_better(self, score: float, than: float) -> bool:
        return score > than if self.objective["direction"] == "max" else score < than

    def best_first(self, trials: Iterable[Trial]) -> list[Trial]:
        return sorted(trials, key=lambda trial: trial.score or 0.0, reverse=self.objective["direction"] == "max")

    def ranked(self) -> list[Trial]:
        """Completed trials, best first."""
        return self.best_first(trial for trial in self.trials.values() if trial.status is TrialStatus.COMPLETED)

    def pareto_front(self) -> list[Trial]:
        """The completed trials that no other beats on one objective without losing on another."""
        signs = {name: 1 if direction == "min" else -1 for name, direction in self.objective["parts"].items()}
        costs = [([sign * t.objectives[name] for name, sign in signs.items()], t) for t in self.ranked()]
        front: list[tuple[list[float], Trial]] = []
        for cost, trial in sorted(costs, key=lambda pair: pair[0]):
            if not any(other != cost and all(map(float.__le__, other, cost)) for other, _ in front):
                front.append((cost, trial))
        return [trial for _, trial in front]

    def last_of_errors_in_a_row(self, count: int) -> Trial | None:
        """The trial at which a serial search would have seen `count` raise in a row, whatever order they ended in.

        A trial that diverged, or whose worker died, neither counts nor breaks the row.
        """
        length, previous = 0, -1
        for trial in self.run_failures:
            if trial.attempts[-1].outcome in ("error", "rejected"):
                between = (self._proposed[number].status for number in range(previous + 1, trial.number))
                is_adjacent = all(status in (TrialStatus.FAILED, TrialStatus.DIVERGED) for status in between)
                length, previous = (length + 1 if is_adjacent else 1), trial.number
                if length >= count:
                    return trial
        return None

    def is_settled_before(self, trial: Trial) -> bool:
        unfinished = (*self.waiting.values(), *self.leases.values(), *self.unsettled.values())
        return all(other.number > trial.number for other in unfinished)

    def worker_hours(self) -> float:
        """Time spent inside trials, over all workers."""
        attempts = (attempt for trial in self.trials.values() for attempt in trial.attempts)
        seconds = sum((attempt.ended or self.last_time) - attempt.started for attempt in attempts)
        return float(seconds * self.opened.get("workers_per_trial", 1) / 3600)

    def elapsed(self, time: float) -> float:
        """Seconds from the search's start to `time`, less the pauses between runs."""
        return time - self.first_time - sum(length for end, length in self.pauses if end <= time)

    def apply(self, event: Event) -> None:
        kind, previous_time, self.last_time = event["event"], self.last_time, event["time"]
        if kind == "opened":
            self._open(event, previous_time)
        elif kind == "ended":
            self.ended = event
        elif kind == "proposed":
            self.space += event.get("space", ())
            trial = Trial(event["trial"], len(self.trials), event["values"], len(self.space))
            self._proposed.append(trial)
            self.trials[trial.id] = self.waiting[trial.id] = trial
            self.counts[trial.status] += 1
        else:
            self._apply_to_trial(self.trials[event["trial"]], event)

    def _open(self, event: Event, previous_time: float) -> None:
        if not self.opened:
            self.first_time = event["time"]
            self.space = list(event["signature"]["space"])
        if event["run"] != self.opened.get("run"):
            if self.opened:
                self.pauses.append((event["time"], event["time"] - previous_time))
            self.ended, self.run_started = None, event["time"]
            self.run_failures = []
            # The workers of an earlier run are gone, and were last known to work back then.
            for trial in list(self.leases.values()):
                self._finish(trial, {"time": previous_time, "outcome": "interrupted", "retry": True})
        self.opened = event

    def _apply_to_trial(self, trial: Trial, event: Event) -> None:
        kind = event["event"]
        if kind == "started":
            trial.attempts.append(Attempt(event["worker"], event["time"]))
            self.leases[event["worker"]] = self.waiting.pop(trial.id)
            self._move(trial, TrialStatus.RUNNING)
        elif kind == "progress":
            trial.curve[event["step"]] = event["value"]
        elif kind == "saved":
            trial.checkpoint = event["checkpoint"]
        elif kind == "declared":
            self.space += event.get("space", ())
        elif kind == "finished":
            self._finish(trial, event)
        elif kind == "settled":
            self._settle(trial, event)

    def _finish(self, trial: Trial, event: Event) -> None:
        attempt = trial.attempts[-1]
        attempt.ended, attempt.outcome, attempt.message = (
            event["time"],
            event["outcome"],
            event.get("message"),
        )
        del self.leases[attempt.worker]
        if event["retry"]:
            self.waiting[trial.id] = trial
            self._move(trial, TrialStatus.WAITING)
            if event["outcome"] == "error":
                trial.checkpoint = None  # The saved state may be what raised.
        else:
            trial.result, trial.values = event, event.get("values", trial.values)
            trial.checkpoint = event.get("checkpoint")
            self.unsettled[trial.id] = trial

    def _settle(self, trial: Trial, event: Event) -> None:
        del self.unsettled[trial.id]
        self.space += event.get("space", ())
        trial.score, trial.best_step = event.get("score"), event.get("best_step")
        trial.objectives = event.get("objectives", {})
        for spent in event.get("spent", ()):
            self.trials[spent].checkpoint = None
        self._move(trial, TrialStatus(event["status"]))
        if trial.status is TrialStatus.FAILED:
            bisect.insort(self.run_failures, trial, key=lambda failed: failed.number)
            self.last_failure = trial
            trial.attempts[-1].message = event.get("message", trial.message)
        if trial.status is TrialStatus.COMPLETED and (
            self.best is None or self.is_better(event["score"], self.best.score or 0.0)
        ):
            self.best = trial

    def _move(self, trial: Trial, status: TrialStatus) -> None:
        self.counts[trial.status] -= 1
        self.counts[status] += 1
        trial.status = status
