"""Finds processes that are neither stepping nor working. Peers wait for each other, so they stall only together."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from tfx_flock.processes import activity
from tfx_flock.processes.activity import Sample
from tfx_flock.runtime.program import PlanT
from tfx_flock.runtime.supervision import Supervision
from tfx_flock.storage.notes import Activity
from tfx_flock.storage.stores.base import Unavailable

BUSY_SHARE = 0.05
"""Of one core. TensorFlow's idle threads use about a fifth of that."""
BUSY_BYTES_PER_SECOND = 16 * 1024
_GROWTH_BYTES = 2**20
_MAX_SAMPLE_SECONDS = 10.0
_SAMPLES = 4


class Idleness:
    """How long a process has done no work. No I/O, and an injected clock."""

    def __init__(self, period: float, clock: Callable[[], float]) -> None:
        self._period, self._clock = period, clock
        self._last, self._sampled_at, self.seconds = Sample(), clock(), 0.0

    @property
    def wants_sample(self) -> bool:
        return self._clock() - self._sampled_at >= self._period

    def add(self, now: Sample) -> None:
        last, passed = self._last, self._clock() - self._sampled_at
        has_worked = (
            now.is_resting
            or (now.beats, now.log_bytes) != (last.beats, last.log_bytes)
            or abs(now.cpu_seconds - last.cpu_seconds) > BUSY_SHARE * passed
            or abs(now.moved_bytes - last.moved_bytes) > BUSY_BYTES_PER_SECOND * passed
            or now.memory_bytes - last.memory_bytes > _GROWTH_BYTES
        )
        # A long gap is the watcher's own, as when the whole machine was paused.
        self.seconds = 0.0 if has_worked else self.seconds + min(passed, 2 * self._period)
        self._last, self._sampled_at = now, self._clock()


class StallWatch:
    """Watches one process from its start. `shortest` is the least limit that `check` will be given."""

    def __init__(self, here: Supervision[PlanT], name: str, pid: int, peers: Sequence[str], shortest: float) -> None:
        self._run, self._name, self._pid = here.run.within(0), name, pid
        self._folder, self._log = here.scratch_of(name), here.logs.path(name)
        self._peers, self._shortest = [peer for peer in peers if peer != name], shortest
        self._idleness = Idleness(min(_MAX_SAMPLE_SECONDS, max(0.5, shortest / _SAMPLES)), time.monotonic)
        self._told_at, self._has_told_stacks = -math.inf, False

    @property
    def wants_sample(self) -> bool:
        return self._idleness.wants_sample

    def check(self, limit: float) -> str | None:
        """Each process's stack, once all have been idle for `limit` seconds."""
        if not self._idleness.wants_sample:
            return None
        self._idleness.add(activity.sample(self._pid, self._folder, self._log))
        idle, theirs = self._idleness.seconds, {}
        try:
            self._tell_peers(idle, limit)
            if idle < limit:
                return None
            self._run.signals()  # TensorFlow waits out an outage in silence.
            theirs = {peer: self._run.activity(peer).read() or Activity(0.0) for peer in self._peers}
        except OSError as error:
            if isinstance(error, Unavailable):
                self._idleness.seconds = 0.0
            return None
        if any(time.time() - each.worked_at < limit for each in theirs.values()):
            return None
        stacks = {self._name: self.stacks(), **{peer: each.stacks for peer, each in theirs.items()}}
        return "\n".join(f"{name}:\n{stack or 'It gave no stack.'}" for name, stack in stacks.items())

    def _tell_peers(self, idle: float, limit: float) -> None:
        is_suspect = idle >= limit / 2
        is_news = not idle and (self._has_told_stacks or time.monotonic() - self._told_at >= self._shortest / _SAMPLES)
        if self._peers and (is_news or (is_suspect and not self._has_told_stacks)):
            self._run.activity(self._name).write(Activity(time.time() - idle, self.stacks() if is_suspect else None))
            self._told_at, self._has_told_stacks = time.monotonic(), is_suspect

    def stacks(self) -> str:
        return activity.stacks(self._pid, self._folder)


def account(seconds: float, setting: str, stacks: str) -> str:
    return f"neither stepped nor worked for {seconds:g} s. If it was waiting for a reason, raise {setting}.\n{stacks}"
