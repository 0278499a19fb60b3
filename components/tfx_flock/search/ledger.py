"""The state of a search: a fold over its journal's events, and nothing else."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from typing_extensions import assert_never

from tfx_flock.search import events
from tfx_flock.search.events import EndReason, Event, Objective, Outcome, TrialStatus
from tfx_flock.search.space import Space, Values
from tfx_flock.storage.signals import Limit

_SHORTEST_SECONDS = 1e-9
_PRUNED_SHARE = 0.05
_CUT_SHORT = (EndReason.TIMEOUT, EndReason.MAX_COST, EndReason.STOPPED)
_NOT_ITS_FAULT = (None, Outcome.LOST, Outcome.INTERRUPTED)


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
    peak: float | None = None
    """The best finite value of `curve`, as far as the latest attempt has got."""
    peak_attempt: int = 0
    latest: float = math.nan
    """The value that it reported last."""
    lead: events.Led | None = None
    """The weights that it has stored while it runs."""
    declarations: Space = field(default_factory=list)
    """Of an attempt that was cut short."""
    must_stop: bool = False

    @property
    def seconds(self) -> float:
        return sum(attempt.ended - attempt.started for attempt in self.attempts if attempt.ended is not None)

    @property
    def message(self) -> str | None:
        return self.attempts[-1].message if self.attempts else None

    @property
    def is_settled(self) -> bool:
        return self.status not in (TrialStatus.WAITING, TrialStatus.RUNNING, TrialStatus.UNFINISHED)

    def count(self, outcome: Outcome) -> int:
        return sum(attempt.outcome == outcome for attempt in self.attempts)

    def count_since_save(self, outcome: Outcome) -> int:
        saved = max((number for number, attempt in enumerate(self.attempts) if attempt.has_saved), default=0)
        return sum(attempt.outcome == outcome for attempt in self.attempts[saved:])


@dataclass
class Work:
    """What some trials have cost."""

    completed: int = 0
    other_seconds: float = 0.0

    def add(self, trial: Trial, full_seconds: float) -> None:
        """No trial counts for more than a full one."""
        if trial.status is TrialStatus.COMPLETED:
            self.completed += 1
        else:
            self.other_seconds += min(trial.seconds, full_seconds or math.inf)

    def in_full_trials(self, full_seconds: float) -> float:
        return self.completed + self.other_seconds / max(full_seconds, _SHORTEST_SECONDS)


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
        self._raised: dict[Limit, int] = {}
        self.space: Space = []
        self.trials: dict[str, Trial] = {}
        self.counts: Counter[TrialStatus] = Counter()
        self.leader: Trial | None = None
        """The completed trial with the best score."""
        self.completed: list[Trial] = []
        """Best first, and of equal scores the one that was proposed first."""
        self.unfinished: Trial | None = None
        """The trial that has that status. A later run takes it up again."""
        self.incumbent: Trial | None = None
        self.repeats: dict[str, Trial] = {}
        """The further runs of finalists, which are not among `trials` or `counts`."""
        self.weights: dict[str, str] = {}
        """The file of each trial that has one."""
        self.completed_seconds = 0.0
        self._work, self._since_gain = Work(), Work()
        self._are_scores_peaks, self._has_peak_beaten_end = True, False
        self._fits: set[str] = set()
        # Dicts serve as ordered sets.
        self.waiting: dict[str, Trial] = {}
        self.unsettled: dict[str, Trial] = {}
        self.leases: dict[str, Trial] = {}
        """The trial that each worker holds."""
        self.revoked: set[str] = set()
        """The workers whose last attempt was ended for them, and which may be running it still."""
        self.run_failures: list[Trial] = []
        """The trials that have failed in this run, in the order of proposal."""
        self._failed_in_run: set[str] = set()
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
        return self.trials[self.standings[0].trial] if self.standings else self.unfinished or self.leader

    @property
    def full_trial_seconds(self) -> float:
        return self.completed_seconds / max(1, self.counts[TrialStatus.COMPLETED])

    @property
    def may_publish_unfinished(self) -> bool:
        """An epoch stands for a trial's score only if that held for all completed ones, and all are of one fit."""
        return self.opened.publishes_unfinished and self._are_scores_peaks and len(self._fits) <= 1

    def limit(self, name: Limit) -> float | None:
        """The user's setting, unless it has been raised by hand."""
        given: float | None = getattr(self.opened, name)
        return self._raised.get(name, given)

    def work_since_gain(self) -> float:
        """In full trials. Points that were given count for nothing, as they look nowhere new."""
        return self._since_gain.in_full_trials(self.full_trial_seconds)

    def work(self) -> float:
        """Of the trials that have ended, in full trials. Until one has completed, it is a guess."""
        if self.leader is None:
            failures = self.counts[TrialStatus.FAILED] + self.counts[TrialStatus.DIVERGED]
            return failures + _PRUNED_SHARE * self.counts[TrialStatus.PRUNED]
        return self._work.in_full_trials(self.full_trial_seconds)

    def front_runner(self) -> tuple[Trial, float] | None:
        """The trial in flight that would be published if the search were cut short now, with its score so far."""
        if not self.may_publish_unfinished:
            return None
        found, to_beat = [], self.objective.cost(self.leader.score or 0.0) if self.leader else math.inf
        for trial in (*self.leases.values(), *self.waiting.values()):
            so_far = self._score_so_far(trial)
            score = (trial.lead.score if trial.lead else math.nan) if self.opened.keeps_weights else so_far
            is_ahead = max(self.objective.cost(so_far), self.objective.cost(score)) < to_beat
            if is_ahead and not (trial.repeats or trial.must_stop) and trial.attempts[-1].outcome in _NOT_ITS_FAULT:
                found.append((trial, score))
        return min(found, key=lambda pair: (self.objective.cost(pair[1]), pair[0].number), default=None)

    def _score_so_far(self, trial: Trial) -> float:
        """The user's code may score a trial by its last epoch, until a completed one has shown that it does not."""
        if trial.peak is None:
            return math.nan
        return trial.peak if self.opened.scores_best_epoch or self._has_peak_beaten_end else trial.latest

    def find(self, trial_id: str) -> Trial | None:
        return self.trials.get(trial_id) or self.repeats.get(trial_id)

    def __getitem__(self, trial_id: str) -> Trial:
        return self.trials.get(trial_id) or self.repeats[trial_id]

    def best_first(self, trials: Iterable[Trial]) -> list[Trial]:
        return sorted(trials, key=lambda trial: trial.score or 0.0, reverse=self.objective.direction == "max")

    def ranked(self) -> list[Trial]:
        """The trials to publish, best first. Finalists that were run again lead, in the order of their standings."""
        by_score = [self.unfinished, *self.completed] if self.unfinished else list(self.completed)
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

    def last_of_errors_in_a_row(self, count: int, near: Trial | None = None) -> Trial | None:
        """The trial at which a serial search would have seen `count` raise in a row, whatever order they ended in.

        A trial that diverged, or whose worker died, neither counts nor breaks the row. With `near`, only the row
        that has that trial is looked at.
        """
        failed = (TrialStatus.FAILED, TrialStatus.DIVERGED)
        first = near.number if near else 0
        while first and self._proposed[first - 1].status in failed:
            first -= 1
        length = 0
        for number in range(first, len(self._proposed)):
            trial = self._proposed[number]
            if trial.status not in failed:
                if near:
                    break
                length = 0
            elif trial.id in self._failed_in_run and trial.result and trial.result.outcome.has_raised:
                length += 1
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
            case events.Extended():
                self._raised[event.limit] = event.value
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
                self._progress(self[event.trial], event)
            case events.Measured():
                logs = self[event.trial].logs
                logs[event.step] = {**logs[event.step], **event.metrics} if event.step in logs else event.metrics
            case events.Saved():
                self[event.trial].checkpoint = event.checkpoint
                self[event.trial].attempts[-1].has_saved = True
            case events.Led():
                self[event.trial].lead = event
            case events.StopRequested():
                self[event.trial].must_stop = True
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
        if self.ended or self.unfinished:
            self._choose_unfinished()

    def _choose_unfinished(self) -> None:
        """Results that were on their way at the end still count, so this is done again after each."""
        if trial := self.unfinished:
            self.unfinished, trial.score, trial.objectives = None, None, {}
            self._move(trial, TrialStatus.WAITING)
        if self.ended and self.ended.reason in _CUT_SHORT and not self.standings and (found := self.front_runner()):
            self.unfinished, score = found
            self.unfinished.score, self.unfinished.objectives = score, dict.fromkeys(self.objective.parts, score)
            self._move(self.unfinished, TrialStatus.UNFINISHED)

    def _progress(self, trial: Trial, event: events.Progressed) -> None:
        self._fits.add(event.fit)
        if event.is_inside_epoch:
            return
        trial.latest = event.value
        has_gone_back, trial.curve[event.step] = event.step in trial.curve, event.value
        if has_gone_back and len(trial.attempts) > trial.peak_attempt:  # A new attempt may not train alike.
            values = [value for step, value in trial.curve.items() if step <= event.step]
        else:
            values = [event.value, math.nan if trial.peak is None else trial.peak]
        trial.peak = min(filter(math.isfinite, values), key=self.objective.cost, default=None)
        trial.peak_attempt = len(trial.attempts)

    def _open(self, event: events.Opened, previous_time: float) -> None:
        if self.is_empty:
            self.first_time = self.run_started = event.time
            self.space = list(event.signature.space)
        elif event.run != self.opened.run:
            self.pauses.append((event.time, event.time - previous_time))
            self.ended, self.run_started, self.run_failures = None, event.time, []
            self._failed_in_run.clear()
            unchanged = [name for name in self._raised if getattr(event, name) == getattr(self.opened, name)]
            self._raised = {name: self._raised[name] for name in unchanged}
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
        trial.declarations = (event.declarations or trial.declarations) if event.retry else []
        if not event.retry or event.outcome is Outcome.ERROR:
            trial.lead = None
        if event.retry:
            self.waiting[trial.id] = trial
            self._move(trial, TrialStatus.WAITING)
            if event.outcome is Outcome.ERROR:
                trial.checkpoint = trial.peak = None  # The saved state may be what raised.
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
            self._failed_in_run.add(trial.id)
            self.last_failure = trial
        self._work.add(trial, self.full_trial_seconds)
        if self.leader and not trial.is_given:
            self._since_gain.add(trial, self.full_trial_seconds)
        if trial.status is TrialStatus.COMPLETED:
            self.completed_seconds += trial.seconds
            bisect.insort(self.completed, trial, key=lambda each: (self.objective.cost(each.score or 0.0), each.number))
            is_peak = trial.peak is not None and math.isclose(trial.peak, trial.score or 0.0, rel_tol=1e-6)
            self._are_scores_peaks &= is_peak
            self._has_peak_beaten_end |= is_peak and not math.isclose(trial.latest, trial.score or 0.0, rel_tol=1e-6)
            if self.leader is None or self.objective.is_better(trial.score or 0.0, self.leader.score or 0.0):
                self.leader, self._since_gain = trial, Work()

    def _move(self, trial: Trial, status: TrialStatus) -> None:
        if not trial.repeats:
            self.counts[trial.status] -= 1
            self.counts[status] += 1
        trial.status = status
