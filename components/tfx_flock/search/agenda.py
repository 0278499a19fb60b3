"""What to ask the oracle next, and when the search has nothing left to try."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable

from tfx_flock.search.chief import Chief
from tfx_flock.search.interfaces import Oracle
from tfx_flock.search.journal import Event

Task = Callable[[], Event | None]

_SLOW_SECONDS = 0.1
_BATCH_SIZE = 64
_BATCH_SECONDS = 0.02


def work_through(tasks: Iterable[Task]) -> list[tuple[Event | None, float]]:
    """Each task's event and seconds. It stops early rather than keep finished work from the workers."""
    results: list[tuple[Event | None, float]] = []
    deadline = time.monotonic() + _BATCH_SECONDS
    for task in tasks:
        began = time.monotonic()
        results.append((event := task(), time.monotonic() - began))
        if event is None or time.monotonic() > deadline:
            break
    return results


class Agenda:
    """Hands out one batch of tasks at a time. The tasks alone may run on another thread."""

    def __init__(self, chief: Chief, oracle: Oracle) -> None:
        self._chief = chief
        self._oracle = oracle
        self._declined = False
        self._proposal_seconds = 0.0
        self._trial_seconds = 0.0

    def next_tasks(self, idle_workers: int) -> list[Task]:
        """Results come before proposals, so that one worker gets the points of a serial search."""
        chief, ledger = self._chief, self._chief.ledger
        if chief.declarations:
            return [functools.partial(self._oracle.declare, *chief.declarations.pop(0))]
        if ledger.unsettled:
            trials = itertools.islice(ledger.unsettled.values(), _BATCH_SIZE)
            return [functools.partial(self._oracle.settle, trial) for trial in trials]
        if ledger.ended or chief.awaits_space or chief.doom:
            return []
        is_quiet = not ledger.leases and not ledger.waiting
        if self._declined:
            if is_quiet:
                chief.end("completed")
            return []
        # With no worker to ask, the oracle is asked anyway: the search may have nothing left to try.
        if is_quiet and len(chief.workers) == 0:
            return [self._oracle.propose]
        wanted = idle_workers + self._lookahead() - len(ledger.waiting)
        # The first trial may change the space for the rest.
        return [self._oracle.propose] * min(wanted, _BATCH_SIZE if ledger.trials else 1)

    def done(self, event: Event | None, seconds: float) -> None:
        self._declined = event is None
        if event is None:
            return
        if event["event"] == "proposed":
            self._proposal_seconds = seconds
        elif event["event"] == "settled":
            attempt = self._chief.ledger.trials[event["trial"]].attempts[-1]
            took = (attempt.ended or 0.0) - attempt.started
            self._trial_seconds = 0.8 * (self._trial_seconds or took) + 0.2 * took
        self._chief.record(event)

    def _lookahead(self) -> int:
        """A slow oracle works ahead, by no more than the workers will use: early points know less."""
        busy = len(self._chief.ledger.leases)
        if self._proposal_seconds < _SLOW_SECONDS or self._chief.ledger.opened["workers"] == 1:
            return 0
        return min(busy, 1 + math.ceil(busy * self._proposal_seconds / max(self._trial_seconds, 1e-3)))
