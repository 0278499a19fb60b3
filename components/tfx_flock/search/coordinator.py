"""The rules of a search: leases, retries and budgets. No I/O, no threads, and an injected clock.

Every change is an event, applied to the ledger and left in `outbox`. The caller must make the outbox
durable before it passes on an assignment or an acknowledgement.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tfx_flock.search import confirming, events, messages, top_trials
from tfx_flock.search.events import EndReason, Event, Outcome, TrialStatus
from tfx_flock.search.ledger import Ledger, Trial
from tfx_flock.search.resuming import InheritedSpace
from tfx_flock.search.scheduler import Decision, Scheduler
from tfx_flock.search.space import Space
from tfx_flock.search.workers import Workers
from tfx_flock.settings.work import Search
from tfx_flock.storage.signals import Limit

MAX_LOST_LEASES = 20
"""Pre-emption is not the trial's fault, but a trial that always takes its machine down must end too."""

HOLD_SECONDS = 1.0
"""For which one word of a wait stops a trial's clock."""

_LIMITS_WITH_PROGRESS = 10
_ROUNDING = 1e-9
_ROUNDS_TO_SPARE = 1
"""For the trials in flight, before the finalists run again."""
_HEARTBEATS_PER_SECOND = 50
_BY_HAND = "it was stopped by hand"


def heartbeat_interval(workers: int, lease_timeout: float) -> float:
    """Longer with many workers, or the coordinator would do little else. Each lease still spans five."""
    return min(max(1.0, workers / _HEARTBEATS_PER_SECOND), lease_timeout / 5)


@dataclass(frozen=True)
class Rules:
    """The limits of one search, from `Search` and from the user's tuner."""

    search: Search
    max_retries: int = 0
    max_consecutive_errors: int | None = 3
    space_may_grow: bool = False
    money_lasts_until: float = math.inf
    has_own_ranking: bool = False
    """Whether the user's oracle scores or ranks trials in a way that cannot be foreseen."""
    has_closing_work: bool = False
    """Whether the user's code runs after the last trial, and so may pick or export one of the completed trials."""
    scores_best_epoch: bool = False
    """Whether a trial's score is known to be that of its best epoch, as it is in keras-tuner's own trials."""

    @property
    def publishes_unfinished(self) -> bool:
        return self.search.pruner == "auto" and not (self.has_own_ranking or self.has_closing_work)


@dataclass(frozen=True)
class FailureLimit:
    """The trial at which too many have failed."""

    trial: Trial
    reason: EndReason
    error: str


@dataclass
class _Hold:
    """The time that a trial has waited for the store."""

    until: float = 0.0
    seconds: float = 0.0


class Coordinator:
    """The state machine of a search."""

    def __init__(
        self,
        history: Sequence[Event],
        opened: events.Opened,
        rules: Rules,
        scheduler: Scheduler,
        clock: Callable[[], float],
    ) -> None:
        self.ledger = Ledger(history)
        self.workers = Workers(clock)
        self.outbox: list[Event] = []
        self.declarations: list[tuple[str, Space]] = []
        """What running trials have declared and the scheduler has yet to hear."""
        self.rules = rules
        self.max_trials = messages.MAX_STEP
        """A limit that user code has set during the search, below the scheduler's own."""
        self.wanted_trials = 0
        """The `max_trials` that has been asked for by hand, which the scheduler must hear before it is recorded."""
        self.reached_limit: FailureLimit | None = None
        self._scheduler, self._clock = scheduler, clock
        self._declared_so_far: dict[str, Space] = {}
        self._holds: dict[str, _Hold] = {}
        self._inherited = InheritedSpace(history, opened)
        self._last_work = self._last_tick = self._up_since = clock()
        self._space_revealed = any(isinstance(event, events.Declared | events.Settled) for event in history)
        self.record(opened)
        for worker in self.ledger.leases:
            self.workers.enrol(worker)
        self.reached_limit = self._find_reached_limit(None)
        self._check_results()

    @property
    def awaits_space(self) -> bool:
        """Whether the first trial may still declare hyperparameters that later ones should vary."""
        return self.rules.space_may_grow and bool(self.ledger.trials) and not self._space_revealed

    @property
    def heartbeat_interval(self) -> float:
        return heartbeat_interval(len(self.workers), self.rules.search.lease_timeout)

    def is_revoked(self, worker: str) -> bool:
        """Whether it may still be running a trial that is no longer its own."""
        return worker in self.ledger.revoked and worker not in self.workers.between_trials

    def record(self, event: Event) -> None:
        event.time = self._clock()
        self.ledger.apply(event)
        self.outbox.append(event)
        if isinstance(event, events.Declared | events.Settled):
            self._space_revealed = True
        if isinstance(event, events.Settled):
            self._declared_so_far.pop(event.trial, None)
            if self.rules.search.keep_best and not self.rules.has_own_ranking and event.trial in self.ledger.weights:
                for trial in top_trials.displaced(self.ledger, self.rules.search):
                    self.record(events.Displaced(trial=trial))
            has_failed = (
                event.status in (TrialStatus.FAILED, TrialStatus.DIVERGED) and event.trial in self.ledger.trials
            )
            if has_failed:
                self.reached_limit = self._find_reached_limit(None if self.reached_limit else self.ledger[event.trial])
            self._check_results()

    def enrol(self, worker: str) -> bool:
        """False for a worker that has been replaced, or reported dead."""
        if self.workers.is_retired(worker):
            return False
        if replaced := self.workers.enrol(worker):
            self._lose(replaced, Outcome.LOST, "its replica was restarted")
        return True

    def assign(self, worker: str) -> Trial | None:
        """The trial that an enrolled worker is to run: the one it holds, or else the next that waits."""
        self._last_work = self._clock()
        while worker not in self.ledger.leases and self.ledger.waiting and not self.ledger.ended:
            trial = next(iter(self.ledger.waiting.values()))
            self._holds.pop(worker, None)
            self.record(events.Started(trial=trial.id, attempt=len(trial.attempts) + 1, worker=worker))
            if trial.must_stop:
                self._lose(worker, Outcome.STOPPED, _BY_HAND)
        if worker in self.ledger.leases:
            self.workers.between_trials.discard(worker)
        else:
            self.workers.between_trials.add(worker)
        return self.ledger.leases.get(worker)

    def declare(self, request: messages.Declare) -> None:
        if (trial := self._held(request)) and self._accepts(request.declarations):
            self._declared_so_far[trial.id] = request.declarations
            if request.is_complete:
                self.declarations.append((trial.id, request.declarations))

    def lower_limit(self, max_trials: int | None) -> None:
        if max_trials is not None:
            self.max_trials = min(self.max_trials, max_trials)

    def extend(self, limit: Limit, value: int) -> None:
        """Raises a limit that the search has. Asking again changes nothing."""
        if self.ledger.ended or value <= (self.ledger.limit(limit) or math.inf):
            return
        if limit != "max_trials":
            self.record(events.Extended(limit=limit, value=value))
        elif self.max_trials == messages.MAX_STEP:
            self.wanted_trials = max(self.wanted_trials, value)

    def stop_trial(self, trial_id: str) -> None:
        """Ends it for good, unless it has a result already. Asking again changes nothing."""
        trial = self.ledger.trials.get(trial_id)
        if trial and not (trial.result or trial.must_stop or self.ledger.ended):
            self.record(events.StopRequested(trial=trial_id))
            if trial.status is TrialStatus.RUNNING:
                self._lose(trial.attempts[-1].worker, Outcome.STOPPED, _BY_HAND)

    def progress(self, request: messages.Progress) -> Decision:
        trial = self._held(request)
        if trial is None:
            return Decision.STOP
        if request.metrics:
            self.record(events.Measured(trial=trial.id, step=request.step, metrics=request.metrics))
        if request.value is None:
            return Decision.CONTINUE
        point = {name: getattr(request, name) for name in ("trial", "step", "value", "fit", "at", "is_early")}
        self.record(event := events.Progressed(**point))
        if trial.repeats:
            return Decision.CONTINUE
        decision = self._scheduler.on_progress(event)
        # It could not be a finalist otherwise.
        return Decision.CONTINUE if self.rules.search.confirm and trial is self.ledger.incumbent else decision

    def is_among_best(self, request: messages.Rank) -> bool:
        if (trial := self._held(request)) is None:
            return False
        return self.rules.has_own_ranking or top_trials.is_among_best(
            self.ledger, self.rules.search, trial, request.score
        )

    def wants_weights(self, lease: messages.Lease) -> bool:
        trial = self._held(lease)
        return trial is not None and top_trials.has_taken_lead(self.ledger, trial)

    def lead(self, request: messages.Lead) -> None:
        if trial := self._held(request):
            self.record(events.Led(trial=trial.id, score=request.score, weights=request.weights))

    def save(self, request: messages.Save) -> None:
        if trial := self._held(request):
            self.record(events.Saved(trial=trial.id, checkpoint=request.checkpoint))

    def finish(self, request: messages.Finish) -> bool:
        """Takes a result once. Returns whether this attempt's report counts, however often it is sent."""
        trial = self._held(request)
        if trial is None:
            known = self.ledger.find(request.trial)
            return known is not None and any(
                (number, attempt.worker, attempt.outcome) == (request.attempt, request.worker, request.outcome)
                for number, attempt in enumerate(known.attempts, 1)
            )
        if not self._accepts(request.declarations):
            return False
        self.record(
            events.Finished(
                trial=trial.id,
                attempt=request.attempt,
                outcome=request.outcome,
                retry=request.outcome is Outcome.ERROR and trial.count(Outcome.ERROR) < self.rules.max_retries,
                values=request.values,
                declarations=request.declarations or self._declared_so_far.get(trial.id, []),
                reports=request.reports,
                message=request.message,
                checkpoint=request.checkpoint,
                weights=request.weights,
            )
        )
        return True

    def heartbeat(self, alive: Iterable[str], dead: Mapping[str, str], stalled: Collection[str] = ()) -> list[str]:
        """Renews leases. Returns the living workers that should be killed, as their trial is void."""
        for worker, cause in dead.items():
            # A stall is the trial's own, as an exception is, and so a row of them ends the search.
            self._lose(worker, Outcome.ERROR if worker in stalled else Outcome.CRASHED, f"its worker {cause}")
            self.workers.retire(worker)
        for worker in (alive := list(alive)):
            self.workers.hear(worker)
        return list(filter(self.is_revoked, alive))

    def leave(self, worker: str) -> None:
        self._lose(worker, Outcome.LOST, "its worker left")
        self.workers.retire(worker)

    def hold(self, workers: Iterable[str]) -> None:
        """These wait for the store, and `trial_timeout` leaves that time out."""
        for worker in (worker for worker in workers if worker in self.ledger.leases):
            self._holds.setdefault(worker, _Hold()).until = self._clock() + HOLD_SECONDS

    def tick(self) -> None:
        """Applies the deadlines. Call it several times in each lease."""
        now, search = self._clock(), self.rules.search
        if now - self._last_tick > search.lease_timeout / 2:
            self.workers.hear_all()  # The silence was this coordinator's own.
            self._up_since = self._last_work = now
        for hold in self._holds.values():
            hold.seconds += max(0, min(now, hold.until) - self._last_tick)
        self._last_tick = now
        for worker, trial in list(self.ledger.leases.items()):
            self._last_work = now
            spent = now - max(trial.attempts[-1].started, self._up_since) - self._holds.get(worker, _Hold()).seconds
            if self.workers.silence(worker) > search.lease_timeout:
                self._lose(worker, Outcome.LOST, f"its worker was silent for {search.lease_timeout:g} s")
            elif search.trial_timeout and spent > search.trial_timeout:
                self._lose(worker, Outcome.TIMED_OUT, f"it ran past trial_timeout={search.trial_timeout:g} s")
        deadline, reason = self._deadline()
        if now >= deadline:
            self.end(reason)
        elif now - self._last_work > search.startup_timeout:
            self.end(
                EndReason.NO_WORKERS,
                f"No worker has asked for a trial for {search.startup_timeout:g} s. "
                "Read the workers' logs, or raise Search(startup_timeout=...).",
            )

    def room_in_budget(self) -> int:
        """How many more trials may start now. One in flight counts in full, until it is pruned."""
        if not (budget := self.ledger.limit("budget")):
            return messages.MAX_STEP
        ledger = self.ledger
        return math.ceil(budget - ledger.work() - len(ledger.waiting) - len(ledger.leases) - _ROUNDING)

    def reason_to_wind_down(self) -> EndReason | None:
        """Why to try no new point. Trials in flight go on, as those that a pruner has let live are the best hope."""
        ledger, search = self.ledger, self.rules.search
        if search.confirm and self._has_reached_target():
            return EndReason.TARGET_SCORE
        if search.patience and ledger.work_since_gain() >= search.patience:
            return EndReason.PATIENCE
        if self.room_in_budget() <= 0:
            return EndReason.BUDGET
        if search.confirm and ledger.leader:
            deadline, reason = self._deadline()
            rounds = _ROUNDS_TO_SPARE + math.ceil(confirming.most_runs(ledger, search.confirm) / ledger.opened.workers)
            if self._clock() + rounds * ledger.full_trial_seconds >= deadline:
                return reason
        return None

    def conclude(self, reason: EndReason) -> None:
        """Ends a search that has no trial in flight, once its finalists have been run again."""
        runs = confirming.missing_runs(self.ledger, self.rules.search.confirm or 0) if self.ledger.leader else []
        for run in runs:
            self.record(run)
        if not runs:
            self.end(reason)

    def end(self, reason: EndReason, error: str | None = None) -> None:
        """Ends the search. Trials in flight are left for a later run to take up."""
        if self.ledger.ended:
            return
        for worker in list(self.ledger.leases):
            self._lose(worker, Outcome.INTERRUPTED, "the search ended")
        standings = confirming.standings(self.ledger) if self.rules.search.confirm and not error else []
        self.record(events.Ended(reason=reason, error=error, standings=standings))

    def failure(self) -> str | None:
        """Why the ended search has no result to publish."""
        ledger = self.ledger
        error = ledger.ended.error if ledger.ended else None
        if not error and ledger.best is None:
            counts = ", ".join(f"{count} {status.value}" for status, count in ledger.counts.items() if count)
            error = f"No trial completed ({counts or 'none was proposed'})."
            if ledger.ended and ledger.ended.reason in (EndReason.TIMEOUT, EndReason.MAX_COST):
                error += f" Raise Search({ledger.ended.reason.value}=...)."
        if error and ledger.last_failure:
            error += f"\nThe last to fail was trial {ledger.last_failure.id}:\n{ledger.last_failure.message}"
        return error

    def _deadline(self) -> tuple[float, EndReason]:
        timeout = self.ledger.run_started + (self.ledger.limit("timeout") or math.inf)
        return min((timeout, EndReason.TIMEOUT), (self.rules.money_lasts_until, EndReason.MAX_COST))

    def _held(self, lease: messages.Lease) -> Trial | None:
        self.workers.hear(lease.worker)
        trial = self.ledger.leases.get(lease.worker)
        return trial if trial and (trial.id, len(trial.attempts)) == (lease.trial, lease.attempt) else None

    def _accepts(self, declarations: Space) -> bool:
        if refusal := self._inherited.refusal(declarations):
            self.end(EndReason.CHANGED_SPACE, refusal)
        return not refusal

    def _lose(self, worker: str, outcome: Outcome, cause: str) -> None:
        if (trial := self.ledger.leases.get(worker)) is None:
            return
        crashes, attempt = self.rules.search.max_crashes_per_trial, len(trial.attempts)
        limits = {Outcome.CRASHED: crashes, Outcome.LOST: MAX_LOST_LEASES, Outcome.TIMED_OUT: 1, Outcome.STOPPED: 1}
        limit = {**limits, Outcome.ERROR: self.rules.max_retries + 1}.get(outcome, math.inf)
        # A trial that saves is getting on, but not if each attempt has to start again.
        counts_all = outcome is Outcome.ERROR or trial.count(outcome) >= _LIMITS_WITH_PROGRESS * limit
        retry = (trial.count if counts_all else trial.count_since_save)(outcome) + 1 < limit
        message = f"Attempt {attempt} ended because {cause}{'' if outcome is Outcome.ERROR else '.'}"
        # Without these, a grid would never vary what only this trial has declared.
        declared = self._declared_so_far.get(trial.id, [])
        self.record(
            events.Finished(
                trial=trial.id, attempt=attempt, outcome=outcome, retry=retry, declarations=declared, message=message
            )
        )

    def _check_results(self) -> None:
        ledger, target = self.ledger, self.rules.search.target_score
        if self._has_reached_target():
            self.reached_limit = None
            if not self.rules.search.confirm:
                self.end(EndReason.TARGET_SCORE)
        # An earlier trial may yet reach the target, and a serial search would have stopped there.
        elif (limit := self.reached_limit) and (target is None or ledger.is_settled_before(limit.trial)):
            self.end(limit.reason, limit.error)

    def _has_reached_target(self) -> bool:
        leader, target = self.ledger.leader, self.rules.search.target_score
        return (
            target is not None
            and leader is not None
            and not self.ledger.objective.is_better(target, leader.score or 0.0)
        )

    def _find_reached_limit(self, near: Trial | None) -> FailureLimit | None:
        failures, allowed = self.ledger.run_failures, self.rules.search.max_failed_trials
        if allowed is not None and len(failures) > allowed:
            error = f"{len(failures)} trials failed, and Search allows max_failed_trials={allowed}."
            return FailureLimit(failures[allowed], EndReason.MAX_FAILED_TRIALS, error)
        limit = self.rules.max_consecutive_errors
        if limit and (last := self.ledger.last_of_errors_in_a_row(limit, near)):
            error = f"{limit} trials in a row raised, which is the tuner's max_consecutive_failed_trials."
            return FailureLimit(last, EndReason.CONSECUTIVE_FAILURES, error)
        return None
