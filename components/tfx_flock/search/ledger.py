"""The state of a search: a fold over its journal's events, and nothing else."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from typing_extensions import assert_never

from tfx_flock.search import events
from tfx_flock.search.events import Event, Objective, Outcome, TrialStatus
from tfx_flock.search.space import Space, Values


@dataclass(slots=True)
class Attempt:
    """One worker's try at a trial."""

    worker: str
    started: float
    ended: float | None = None
    outcome: Outcome | None = None
    message: str | None = None
    has_saved: bool = False


@dataclass(slots=True)
class Trial:
    """One point of the space, with its attempts and its result."""

    id: str
    number: int
    """Its place in the order of proposal, from 0."""
    values: Values
    space_size: int
    """How much of the search's space was known when the trial was proposed."""
    status: TrialStatus = TrialStatus.WAITING
    attempts: list[Attempt] = field(default_factory=list)
    curve: dict[int, float] = field(default_factory=dict)
    logs: dict[int, dict[str, float]] = field(default_factory=dict)
    """Of each epoch, by the same steps as `curve`."""
    checkpoint: str | None = None
    result: events.Finished | None = None
    """Of the last attempt, once there will be no other."""
    score: float | None = None
    best_step: int | float | None = None
    objectives: dict[str, float] = field(default_factory=dict)
    is_given: bool = False
    """Whether its point came from the user or an earlier search."""
    repeats: str | None = None

    @property
    def seconds(self) -> float:
        return sum(attempt.ended - attempt.started for attempt in self.attempts if attempt.ended is not None)

    @property
    def message(self) -> str | None:
        return self.attempts[-1].message if self.attempts else None

    @property
    def is_settled(self) -> bool:
        return self.status not in (TrialStatus.WAITING, TrialStatus.RUNNING)

    def count(self, outcome: Outcome) -> int:
        return sum(attempt.outcome == outcome for attempt in self.attempts)

    def count_since_save(self, outcome: Outcome) -> int:
        saved = max((number for number, attempt in enumerate(self.attempts) if attempt.has_saved), default=0)
        return sum(attempt.outcome == outcome for attempt in self.attempts[saved:])


class Ledger:
    """The state that a search's events add up to. Its first event is an `Opened`."""

    opened: events.Opened
    """The latest one."""

    def __init__(self, history: Iterable[Event] = ()) -> None:
        self.is_empty = True
        self.ended: events.Ended | None = None
        self.first_time = self.run_started = self.last_time = 0.0
        self.pauses: list[tuple[float, float]] = []
        """When each later run began, and how long after the one before it."""
        self.space: Space = []
        self.trials: dict[str, Trial] = {}
        self.counts: Counter[TrialStatus] = Counter()
        self.leader: Trial | None = None
        """The completed trial with the best score."""
        self.incumbent: Trial | None = None
        self.repeats: dict[str, Trial] = {}
        """The further runs of finalists, which are not among `trials` or `counts`."""
        self.weights: dict[str, str] = {}
        """The file of each trial that has one."""
        self.completed_seconds = 0.0
        self._since_gain: list[Trial] = []
        # Dicts serve as ordered sets.
        self.waiting: dict[str, Trial] = {}
        self.unsettled: dict[str, Trial] = {}
        self.leases: dict[str, Trial] = {}
        """The trial that each worker holds."""
        self.revoked: set[str] = set()
        """The workers whose last attempt was ended for them, and which may be running it still."""
        self.run_failures: list[Trial] = []
        """The trials that have failed in this run, in the order of proposal."""
        self.last_failure: Trial | None = None
        self._proposed: list[Trial] = []
        for event in history:
            self.apply(event)

    @property
    def objective(self) -> Objective:
        return self.opened.signature.objective

    @property
    def standings(self) -> list[events.Standing]:
        return self.ended.standings if self.ended else []

    @property
    def best(self) -> Trial | None:
        """The trial to publish."""
        return self.trials[self.standings[0].trial] if self.standings else self.leader

    @property
    def full_trial_seconds(self) -> float:
        return self.completed_seconds / max(1, self.counts[TrialStatus.COMPLETED])

    def work_since_gain(self) -> float:
        """In full trials. Points that were given count for nothing, as they look nowhere new."""
        full = self.full_trial_seconds
        return sum(
            1 if trial.status is TrialStatus.COMPLETED or trial.seconds >= full else trial.seconds / full
            for trial in self._since_gain
        )

    def find(self, trial_id: str) -> Trial | None:
        return self.trials.get(trial_id) or self.repeats.get(trial_id)

    def __getitem__(self, trial_id: str) -> Trial:
        return self.trials.get(trial_id) or self.repeats[trial_id]

    def best_first(self, trials: Iterable[Trial]) -> list[Trial]:
        return sorted(trials, key=lambda trial: trial.score or 0.0, reverse=self.objective.direction == "max")

    def ranked(self) -> list[Trial]:
        """Completed trials, best first. Finalists that were run again lead, in the order of their standings."""
        by_score = self.best_first(trial for trial in self.trials.values() if trial.status is TrialStatus.COMPLETED)
        places = {standing.trial: place for place, standing in enumerate(self.standings)}
        return sorted(by_score, key=lambda trial: places.get(trial.id, len(places))) if places else by_score

    def pareto_front(self) -> list[Trial]:
        """The completed trials that no other beats on one objective without losing on another."""
        signs = {name: 1 if direction == "min" else -1 for name, direction in self.objective.parts.items()}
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
            if trial.result and trial.result.outcome.has_raised:
                between = (self._proposed[number].status for number in range(previous + 1, trial.number))
                is_adjacent = all(status in (TrialStatus.FAILED, TrialStatus.DIVERGED) for status in between)
                length, previous = (length + 1 if is_adjacent else 1), trial.number
                if length >= count:
                    return trial
        return None

    def is_settled_before(self, trial: Trial) -> bool:
        unfinished = (*self.waiting.values(), *self.leases.values(), *self.unsettled.values())
        return all(other.number > trial.number for other in unfinished)

    def trials_and_repeats(self) -> list[Trial]:
        return [*self.trials.values(), *self.repeats.values()]

    def worker_hours(self) -> float:
        """Time spent inside trials, over all workers."""
        attempts = (attempt for trial in self.trials_and_repeats() for attempt in trial.attempts)
        seconds = sum((attempt.ended or self.last_time) - attempt.started for attempt in attempts)
        return float(seconds * self.opened.workers_per_trial / 3600)

    def elapsed(self, time: float) -> float:
        """Seconds from the search's start to `time`, less the pauses between runs."""
        return time - self.first_time - sum(length for end, length in self.pauses if end <= time)

    def apply(self, event: Event) -> None:
        previous_time, self.last_time = self.last_time, event.time
        match event:
            case events.Opened():
                self._open(event, previous_time)
            case events.Proposed():
                self._propose(event)
            case events.Started():
                trial = self.leases[event.worker] = self.waiting.pop(event.trial)
                trial.attempts.append(Attempt(event.worker, event.time))
                self.revoked.discard(event.worker)
                self._move(trial, TrialStatus.RUNNING)
            case events.Declared():
                self.space += event.space
            case events.Progressed():
                if not event.is_inside_epoch:
                    self[event.trial].curve[event.step] = event.value
            case events.Measured():
                logs = self[event.trial].logs
                logs[event.step] = {**logs[event.step], **event.metrics} if event.step in logs else event.metrics
            case events.Saved():
                self[event.trial].checkpoint = event.checkpoint
                self[event.trial].attempts[-1].has_saved = True
            case events.Finished():
                self._finish(self[event.trial], event)
            case events.Settled():
                self._settle(self[event.trial], event)
            case events.Displaced():
                del self.weights[event.trial]
            case events.Ended():
                self.ended = event
            case _:
                assert_never(event)

    def _open(self, event: events.Opened, previous_time: float) -> None:
        if self.is_empty:
            self.first_time = self.run_started = event.time
            self.space = list(event.signature.space)
        elif event.run != self.opened.run:
            self.pauses.append((event.time, event.time - previous_time))
            self.ended, self.run_started, self.run_failures = None, event.time, []
            # The workers of an earlier run are gone, and were last known to work back then.
            for trial in list(self.leases.values()):
                self._finish(
                    trial,
                    events.Finished(
                        trial=trial.id,
                        attempt=len(trial.attempts),
                        outcome=Outcome.INTERRUPTED,
                        retry=True,
                        time=previous_time,
                    ),
                )
            self.revoked.clear()
        self.opened, self.is_empty = event, False

    def _propose(self, event: events.Proposed) -> None:
        self.space += event.space
        trial = Trial(event.trial, len(self.trials), event.values, len(self.space), is_given=event.warm)
        self.waiting[trial.id], trial.repeats = trial, event.repeats
        if event.repeats:
            self.repeats[trial.id] = trial
            return
        self._proposed.append(trial)
        self.trials[trial.id] = trial
        self.counts[trial.status] += 1
        self.incumbent = trial if event.is_incumbent else self.incumbent

    def _finish(self, trial: Trial, event: events.Finished) -> None:
        attempt = trial.attempts[-1]
        attempt.ended, attempt.outcome, attempt.message = event.time, event.outcome, event.message
        del self.leases[attempt.worker]
        if event.outcome.is_imposed:
            self.revoked.add(attempt.worker)
        if event.retry:
            self.waiting[trial.id] = trial
            self._move(trial, TrialStatus.WAITING)
            if event.outcome is Outcome.ERROR:
                trial.checkpoint = None  # The saved state may be what raised.
        else:
            trial.result, trial.checkpoint = event, event.checkpoint
            trial.values = trial.values if event.values is None else event.values
            self.unsettled[trial.id] = trial
            if event.weights:
                self.weights[trial.id] = event.weights

    def _settle(self, trial: Trial, event: events.Settled) -> None:
        del self.unsettled[trial.id]
        self.space += event.space
        trial.score, trial.best_step, trial.objectives = event.score, event.best_step, event.objectives
        for spent in event.spent:
            self.trials[spent].checkpoint = None
        self._move(trial, event.status)
        if trial.status is TrialStatus.FAILED:
            trial.attempts[-1].message = event.message or trial.message
        if trial.repeats:
            return
        if trial.status is TrialStatus.FAILED:
            bisect.insort(self.run_failures, trial, key=lambda failed: failed.number)
            self.last_failure = trial
        if self.leader and not trial.is_given:
            self._since_gain.append(trial)
        if trial.status is TrialStatus.COMPLETED:
            self.completed_seconds += trial.seconds
            if self.leader is None or self.objective.is_better(trial.score or 0.0, self.leader.score or 0.0):
                self.leader, self._since_gain = trial, []

    def _move(self, trial: Trial, status: TrialStatus) -> None:
        if not trial.repeats:
            self.counts[trial.status] -= 1
            self.counts[status] += 1
        trial.status = status
