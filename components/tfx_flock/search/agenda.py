"""What to ask the oracle next, and when the search has nothing left to try."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tfx_flock.search.chief import Chief
from tfx_flock.search.interfaces import Oracle
from tfx_flock.search.journal import Event

Task = Callable[[], Event | None]

_SLOW_SECONDS = 0.1


class Agenda:
    """Hands out one task at a time. The task alone may run on another thread."""

    def __init__(self, chief: Chief, oracle: Oracle) -> None:
        self._chief = chief
        self._oracle = oracle
        self._declined = False
        self._proposal_seconds = 0.0
        self._trial_seconds = 0.0

    def next_task(self, idle_workers: int) -> Task | None:
        """Results come before proposals, so that one worker gets the points of a serial search."""
        chief, ledger = self._chief, self._chief.ledger
        if chief.declarations:
            return functools.partial(self._oracle.declare, *chief.declarations.pop(0))
        if ledger.unsettled:
            return functools.partial(self._oracle.settle, next(iter(ledger.unsettled.values())))
        if ledger.ended or chief.awaits_space:
            return None
        is_quiet = not ledger.leases and not ledger.waiting
        if self._declined:
            if is_quiet:
                chief.end("completed")
            return None
        # With no worker to ask, the oracle is asked anyway: the search may have nothing left to try.
        if (is_quiet and not chief.workers.present(math.inf)) or len(ledger.waiting) < idle_workers + self._lookahead():
            return self._oracle.propose
        return None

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
