"""When to look at a store again. Each listing of a bucket is billed, so looks thin out while nothing is expected."""

from __future__ import annotations

import time
from collections.abc import Callable

from tfx_flock.storage.location import Location

QUIET_SECONDS = 75.0
"""Between a replica's looks while its processes run. What cannot wait reaches it by other ways."""
EXPECTANT_SECONDS = 8.0
"""Between the looks of one that waits for another."""
_NEARBY_SECONDS, _FIRST_SECONDS = 0.15, 0.5


class Backoff:
    """A schedule of polls. Each wait is twice the last, up to `longest`."""

    def __init__(self, place: Location, longest: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._is_nearby, self._clock, self.longest = place.is_nearby, clock, longest
        self.hurry()

    def hurry(self) -> None:
        """Something has happened, and more may follow."""
        self._wait, self._looked_at = 0.0, self._clock()

    @property
    def is_due(self) -> bool:
        return self._clock() - self._looked_at >= min(self._wait, self.longest)

    def looked(self) -> None:
        wait = _NEARBY_SECONDS if self._is_nearby else max(_FIRST_SECONDS, 2 * min(self._wait, self.longest))
        self._wait, self._looked_at = wait, self._clock()

    def take(self) -> bool:
        """Whether a look is due, which the caller then makes."""
        if is_due := self.is_due:
            self.looked()
        return is_due

    def sleep(self) -> None:
        self.looked()
        time.sleep(min(self._wait, self.longest))
