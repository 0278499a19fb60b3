"""Counts the calls of a model's training or validation step, and replays those that a checkpoint holds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import tensorflow as tf

from tfx_flock.frameworks.keras import variables
from tfx_flock.frameworks.keras.fits import Fit
from tfx_flock.frameworks.tensorflow import datasets, tracing
from tfx_flock.processes import activity
from tfx_flock.recovery.checkpoint import CallCounts

_NO_MORE_DATA = (StopIteration, tf.errors.OutOfRangeError)


class CountedStep:
    """A stand-in for a model's `train_function` or `test_function`, during one fit.

    A replayed call trains nothing and only moves the data on. The first call is real, as it makes the variables.
    """

    def __init__(self, fit: Fit, attribute: str, data: object, is_resuming: bool) -> None:
        self._fit, self._attribute, self._data, self._is_resuming = fit, attribute, data, is_resuming
        self.step: Callable[[object], object] | None = None
        self.counts, self.state = CallCounts(), tracing.StepState()
        self.first_logs: object = None
        self.logs: object = None
        self._replayed: CallCounts | None = None
        self._replayed_logs: object = None
        self._is_expected = self._reads_all = False
        self._iterator: object = None
        self._unread_batches = 0

    def __getattr__(self, name: str) -> object:
        """A callback may ask the step for what a `tf.function` has."""
        return getattr(vars(self).get("step"), name)

    @property
    def is_attached(self) -> bool:
        return vars(self._fit.model).get(self._attribute) is self

    def expect(self) -> None:
        """The next call is `fit`'s own, and not a callback's."""
        own = vars(self._fit.model)
        if self.step is None and own.get(self._attribute) is not None:
            self.step, own[self._attribute] = own[self._attribute], self
            self.state = tracing.state_of(self.step)
        self._is_expected = True

    def detach(self) -> None:
        if self.is_attached:
            vars(self._fit.model)[self._attribute] = self.step

    def replay(self, counts: CallCounts | None, last_logs: object) -> None:
        """None ends the replay. A step that logs no metric ends its epoch with `last_logs`."""
        self._replayed, self._replayed_logs = counts, last_logs
        self._reads_all = bool(counts) and datasets.remembers(self._data, self._fit.arguments.get("shuffle"))

    def __call__(self, iterator: object) -> object:
        assert self.step is not None
        if not self._is_expected:
            return self.step(iterator)
        self._is_expected = False
        self.counts.calls += 1
        if is_new_pass := iterator is not self._iterator:
            self._iterator, self._unread_batches = iterator, 0
        try:
            if self.counts.calls == 1:
                with tracing.watching(self.step, self._fit.model.distribute_strategy, self._is_resuming):
                    self.first_logs = self.logs = self.step(iterator)
            elif self._replayed:
                self._skip(self._replayed, is_new_pass)
            else:
                self._catch_up()
                self.logs = self.step(iterator)
        except _NO_MORE_DATA:
            self.counts.ran_out.append(self.counts.calls)
            raise
        if self._replayed_logs is not None:
            self.logs = self._replayed_logs
        return self.logs

    def _skip(self, replayed: CallCounts, is_new_pass: bool) -> None:
        model = self._fit.model
        if not isinstance(model.distribute_strategy, tf.distribute.ParameterServerStrategy):
            self._unread_batches += variables.steps_per_execution(model)
        if self._reads_all or is_new_pass:  # A shuffle draws its seed for a pass at the first batch.
            self._catch_up()
        if self.counts.calls in replayed.ran_out:
            raise StopIteration

    def _catch_up(self) -> None:
        with contextlib.suppress(*_NO_MORE_DATA):
            while self._unread_batches and datasets.skip_batch(self._iterator):
                self._unread_batches -= 1
                activity.beat()
        self._unread_batches = 0
