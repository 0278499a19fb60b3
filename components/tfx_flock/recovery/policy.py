"""The one rule for when to save a checkpoint. No I/O, and an injected clock."""

from __future__ import annotations

import contextlib
import enum
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

MAX_SHARE = 0.02
"""Of the time that saving may take."""
_LEAST_COST_SECONDS = 0.02
_VOTE_SECONDS = 1.0
_MAX_STEPS_BETWEEN_VOTES = 256


class After(enum.Enum):
    """What has just ended."""

    STEP = enum.auto()
    EPOCH = enum.auto()
    LAST_EPOCH = enum.auto()
    SAVE_CALL = enum.auto()
    """A custom loop's call of `save_checkpoint`."""


@dataclass(frozen=True)
class SavePoint:
    """A moment at which a checkpoint could be saved."""

    after: After
    epochs: int = 0
    seconds: float = 0.0
    """Since the fit began."""


class SavePolicy:
    """Says whether to save, so that little work is at risk and saving takes little of the time.

    Args:
        interval: the seconds between checkpoints. With 0, no save is too dear.
        every_epochs: the epochs between further checkpoints, as far as time allows. With 0, there are none.
        free_seconds: the time that saving may take in any case, so that a short run can save after each epoch.
    """

    def __init__(
        self, interval: float, every_epochs: int, free_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._interval, self._every_epochs, self._free_seconds = interval, every_epochs, free_seconds
        self._clock = clock
        self._began = self._saved_at = clock()
        self._spent, self._cost = 0.0, _LEAST_COST_SECONDS

    def should_save(self, point: SavePoint, is_uploading: bool) -> bool:
        # A later fit's checkpoint is of little use without this one's last.
        if point.after is After.LAST_EPOCH and (self._is_affordable() or point.seconds * MAX_SHARE >= self._cost):
            return True
        if is_uploading:
            return False
        if self._clock() - self._saved_at >= max(self._interval, self._cost / MAX_SHARE):
            return True
        if point.after is After.EPOCH:
            return self._every_epochs > 0 and point.epochs % self._every_epochs == 0 and self._is_affordable()
        return point.after is After.SAVE_CALL and self._is_affordable()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """It may be nested."""
        began, spent = self._clock(), self._spent
        try:
            yield
        finally:
            self._saved_at = self._clock()
            self._spent = spent + self._saved_at - began
            self._cost = max(self._saved_at - began, _LEAST_COST_SECONDS)

    def _is_affordable(self) -> bool:
        """Whether a save that is not due fits into half of the share."""
        earned = self._free_seconds + (self._clock() - self._began) * MAX_SHARE / 2
        return not self._interval or self._spent + self._cost <= earned


def steps_until_vote(steps: int, seconds: float) -> int:
    """Workers vote on saving about once a second. The last vote came after `steps` steps, which took `seconds`."""
    return max(1, min(2 * steps, _MAX_STEPS_BETWEEN_VOTES, int(steps * _VOTE_SECONDS / max(seconds, 1e-6))))
