"""Stands in for a model's training or validation step: counts its calls, and replays those that a checkpoint holds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import tensorflow as tf

from tfx_flock.compat import datasets, tracing
from tfx_flock.processes import activity
from tfx_flock.recovery.checkpoint import Tally

_NO_MORE_DATA = (StopIteration, tf.errors.OutOfRangeError)


class CountedStep:
    """A replayed call trains nothing and only moves the data on. The first is real, as it makes the variables.

    Args:
        batches: how many a call takes just now.
        reads_all: whether a pass over the data must be read even if no real step will follow in it.
    """

    def __init__(
        self, step: Callable[[object], object], batches: Callable[[], int], is_resuming: bool, reads_all: bool
    ) -> None:
        self.step, self._batches, self._is_resuming, self._reads_all = step, batches, is_resuming, reads_all
        self.tally = Tally()
        self.replayed: Tally | None = None
        self.replayed_logs: object = None
        """Of the last call. A step that logs no metric ends its epoch with them."""
        self.is_expected = False
        """Whether the next call is `fit`'s own, and not a callback's."""
        self.first_logs: object = None
        self.logs: object = None
        self._iterator: object = None
        self._owed = 0

    def __getattr__(self, name: str) -> object:
        """A callback may ask the step for what a `tf.function` has."""
        return getattr(vars(self).get("step"), name)

    def __call__(self, iterator: object) -> object:
        activity.beat()
        if not self.is_expected:
            return self.step(iterator)
        self.is_expected = False
        self.tally.calls += 1
        is_new, self._iterator = iterator is not self._iterator, iterator
        self._owed *= not is_new
        try:
            if self.tally.calls == 1:
                with tracing.watching(self.step, self._is_resuming):
                    self.first_logs = self.logs = self.step(iterator)
            elif self.replayed:
                self._replay(self.replayed, is_new)
            else:
                self._catch_up()
                self.logs = self.step(iterator)
        except _NO_MORE_DATA:
            self.tally.ran_out.append(self.tally.calls)
            raise
        if self.replayed and self.replayed_logs is not None:
            self.logs = self.replayed_logs
        return self.logs

    def _replay(self, replayed: Tally, is_new: bool) -> None:
        self._owed += self._batches()
        if self._reads_all or is_new:  # A shuffle draws its seed for a pass at the first batch.
            self._catch_up()
        if self.tally.calls in replayed.ran_out:
            raise StopIteration

    def _catch_up(self) -> None:
        with contextlib.suppress(*_NO_MORE_DATA):
            while self._owed and datasets.skip_batch(self._iterator):
                self._owed -= 1
                activity.beat()
        self._owed = 0
