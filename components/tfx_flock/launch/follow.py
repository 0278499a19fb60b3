"""When an executor asks after its job, and when it gives up on it. No I/O, and an injected clock."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable

from tfx_flock.backends.job import JobState, Status
from tfx_flock.storage.location import BRIEF_SECONDS, OUTAGE_SECONDS
from tfx_flock.storage.polling import Backoff
from tfx_flock.storage.signals import Signal, Signals

_QUEUE_NOTE_SECONDS = 60


class Next(enum.Enum):
    """What an executor should do next about its job."""

    ASK_BACKEND = enum.auto()
    READ_SIGNALS = enum.auto()
    WAIT = enum.auto()
    ENDED = enum.auto()
    """The job's status is final."""
    ABORT = enum.auto()
    """It has failed or been cancelled, although the backend does not say so."""
    TIME_OUT = enum.auto()
    FALL_BACK = enum.auto()
    """It has waited for machines as long as the user allows."""


class Follower:
    """The executor's view of one running job."""

    def __init__(
        self,
        timeout: float,
        backend_seconds: float,
        looks: Backoff,
        clock: Callable[[], float],
        max_wait: float | None = None,
    ) -> None:
        self._max_wait, self._waiting_since = max_wait or math.inf, math.inf
        self.has_run = False
        self._clock, self._backend_seconds, self._looks = clock, backend_seconds, looks
        self._next_status = self._seen_at = clock()
        self._deadline = clock() + timeout
        self._abort_at: float | None = None
        self.status: Status | None = None
        self._status_at, self._queued = clock(), 0.0

    @property
    def patience(self) -> float:
        """What is left for the store, which the replicas may have waited for already."""
        return max(BRIEF_SECONDS, OUTAGE_SECONDS - (self._clock() - self._seen_at))

    def decide(self) -> Next:
        now = self._clock()
        if self.status and self.status.state.is_final:
            return Next.ENDED
        if now >= self._next_status:
            return Next.ASK_BACKEND
        if now >= self._deadline:
            return Next.TIME_OUT
        if self._abort_at is not None and now >= self._abort_at:
            return Next.ABORT
        if self._abort_at is None and self._status_at - self._waiting_since >= self._max_wait:
            return Next.FALL_BACK
        return Next.READ_SIGNALS if self._looks.take() else Next.WAIT

    def on_status(self, status: Status) -> bool:
        """Returns whether it is news."""
        previous, self.status = self.status, status
        self._queued += self._clock() - self._status_at if status.is_queued else 0
        self._status_at, self._next_status = self._clock(), self._clock() + self._backend_seconds
        is_waiting = status.state is JobState.PENDING or status.is_short
        self._waiting_since = min(self._waiting_since, self._status_at) if is_waiting else math.inf
        self.has_run |= status.state is JobState.RUNNING
        return (previous is None or str(status) != str(previous)) and not status.state.is_final

    def take_queued_seconds(self) -> float:
        """What has added up since they were last taken. None are given before that is worth a write."""
        if self.status and self.status.is_queued and self._queued < _QUEUE_NOTE_SECONDS:
            return 0.0
        seconds, self._queued = self._queued, 0.0
        return seconds

    def on_signals(self, signals: Signals) -> None:
        now = self._seen_at = self._clock()
        if Signal.FINISHED in signals:
            self._abort_at = None
        elif Signal.CANCELLED in signals:
            self._abort_at = now
        elif signals.is_aborted and self._abort_at is None:
            # A service can take a minute to say why a job failed.
            self._abort_at = now + 10 + 12 * self._backend_seconds
