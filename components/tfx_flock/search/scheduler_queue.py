"""What to ask the scheduler next, and when the search has nothing left to try."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable
from typing import get_args

from tfx_flock.processes import activity
from tfx_flock.search.coordinator import Coordinator
from tfx_flock.search.events import EndReason, Event, Proposed, Settled
from tfx_flock.search.scheduler import Scheduler
from tfx_flock.storage.signals import Limit

SchedulerCall = Callable[[], Event | None]

_SLOW_SECONDS = 0.1
_BATCH_SIZE = 64
_BATCH_SECONDS = 0.02


def make_calls(calls: Iterable[SchedulerCall]) -> list[tuple[Event | None, float]]:
    """Each call's event and seconds. It stops early rather than keep finished work from the workers."""
    results: list[tuple[Event | None, float]] = []
    deadline = time.monotonic() + _BATCH_SECONDS
    for call in calls:
        began = time.monotonic()
        with activity.resting(-1):  # The user's oracle may block.
            results.append((event := call(), time.monotonic() - began))
        if event is None or time.monotonic() > deadline:
            break
    return results


class SchedulerQueue:
    """Hands out one batch of calls at a time. The calls alone may run on another thread."""

    def __init__(self, coordinator: Coordinator, scheduler: Scheduler) -> None:
        self._coordinator = coordinator
        self._scheduler = scheduler
        self._declined = False
        self._reason: EndReason | None = None
        self._limits = self._present_limits()
        self._proposal_seconds = 0.0
        self._trial_seconds = 0.0

    def next_calls(self, idle_workers: int) -> list[SchedulerCall]:
        """Results come before proposals, so that one worker gets the points of a serial search."""
        coordinator, ledger = self._coordinator, self._coordinator.ledger
        if coordinator.declarations:
            return [functools.partial(self._scheduler.on_declared, *coordinator.declarations.pop(0))]
        if ledger.unsettled:
            trials = itertools.islice(ledger.unsettled.values(), _BATCH_SIZE)
            return [functools.partial(self._scheduler.on_result, trial) for trial in trials]
        if ledger.ended or coordinator.awaits_space or coordinator.reached_limit:
            return []
        if coordinator.wanted_trials > (ledger.limit("max_trials") or 0):
            return [functools.partial(self._scheduler.extend, coordinator.wanted_trials)]
        if self._limits != (limits := self._present_limits()):
            self._limits, self._reason = limits, None
        is_quiet = not ledger.leases and not ledger.waiting
        room = min(coordinator.max_trials - len(ledger.trials), coordinator.room_in_budget())
        reason = coordinator.reason_to_wind_down()
        if reason or self._declined or room <= 0 or self._reason:
            if is_quiet:
                self._reason = self._reason or reason or EndReason.COMPLETED
                coordinator.conclude(self._reason)
            return []
        # With no worker to ask, the scheduler is asked anyway: the search may have nothing left to try.
        if is_quiet and len(coordinator.workers) == 0:
            return [self._scheduler.suggest]
        wanted = idle_workers + self._lookahead() - len(ledger.waiting)
        # The first trial may change the space for the rest.
        return [self._scheduler.suggest] * min(wanted, room, _BATCH_SIZE if ledger.trials else 1)

    def done(self, event: Event | None, seconds: float) -> None:
        self._declined = event is None
        if event is None:
            return
        if isinstance(event, Proposed):
            self._proposal_seconds = seconds
        elif isinstance(event, Settled):
            attempt = self._coordinator.ledger[event.trial].attempts[-1]
            took = (attempt.ended or 0.0) - attempt.started
            self._trial_seconds = 0.8 * (self._trial_seconds or took) + 0.2 * took
        self._coordinator.record(event)

    def _present_limits(self) -> list[float | None]:
        return [self._coordinator.ledger.limit(name) for name in get_args(Limit)]

    def _lookahead(self) -> int:
        """A slow scheduler works ahead, by no more than the workers will use: such points ignore the newest results."""
        busy = len(self._coordinator.ledger.leases)
        if self._proposal_seconds < _SLOW_SECONDS or self._coordinator.ledger.opened.workers == 1:
            return 0
        return min(busy, 1 + math.ceil(busy * self._proposal_seconds / max(self._trial_seconds, 1e-3)))
