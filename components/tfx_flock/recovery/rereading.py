"""The time that a restarted fit spends on reading its data again, and when it should rather do without."""

from __future__ import annotations

import time
from collections.abc import Callable

from tfx_flock.recovery.versions import Versions

FREE_SECONDS = 5.0
"""About what starting a process takes anyway."""
MAX_SLOW_RESTARTS = 2


class Rereading:
    """One run of a fit. Only the worker that writes checkpoints has `versions`, in which slow restarts are marked."""

    def __init__(self, versions: Versions | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._versions, self._clock, self._began, self._seconds = versions, clock, clock(), 0.0
        self.is_too_slow = versions is not None and versions.slow_restarts >= MAX_SLOW_RESTARTS
        """Whether the last restarts have each ended before they had trained for as long as they had read."""

    def add(self, seconds: float) -> None:
        if self._versions and self._seconds <= FREE_SECONDS < self._seconds + seconds:
            self._versions.note_slow_restart()
        self._seconds += seconds

    @property
    def is_gaining(self) -> bool:
        trained = self._clock() - self._began - self._seconds
        return trained >= self._seconds - FREE_SECONDS

    def on_save(self) -> None:
        """A fit that has given up its order keeps its marks, since reading again would not bring that back."""
        if self._versions and self.is_gaining and not self.is_too_slow:
            self._versions.forget_slow_restarts()
