"""Tells a process that keeps crashing from one that is unlucky now and then."""

from __future__ import annotations

from collections.abc import Callable

MAX_IN_A_ROW = 5
STEADY_SECONDS = 60.0


class CrashLoop:
    """A count of one process's crashes in quick succession."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._started, self.count = clock, clock(), 0

    def is_hopeless(self) -> bool:
        """Call it at each crash. Unless it is true, the process is taken to start again now."""
        now = self._clock()
        self.count = 1 if now - self._started > STEADY_SECONDS else self.count + 1
        self._started = now
        return self.count >= MAX_IN_A_ROW
