"""Counts the calls of a model's training or validation step, and replays those that a checkpoint holds."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

import tensorflow as tf

from tfx_flock.frameworks.keras import leaps, variables
from tfx_flock.frameworks.keras.fits import Fit
from tfx_flock.frameworks.tensorflow import positions, tracing
from tfx_flock.frameworks.tensorflow.positions import Way
from tfx_flock.processes import activity
from tfx_flock.recovery.checkpoint import CallCounts

_NO_MORE_DATA = (StopIteration, tf.errors.OutOfRangeError)


class CountedStep:
    """A stand-in for a model's `train_function` or `test_function`, during one fit.

    A replayed call trains nothing, and at most moves the data on. The first call is real, as it makes the variables.
    `on_reread` gets the seconds that each batch took to read again.
    """

    def __init__(
        self, fit: Fit, attribute: str, source: positions.Source, is_resuming: bool, on_reread: Callable[[float], None]
    ) -> None:
        self._fit, self._attribute, self._is_resuming, self._on_reread = fit, attribute, is_resuming, on_reread
        self.source, self.counts, self.state = source, CallCounts(), tracing.StepState()
        self.step: Callable[..., object] | None = None
        self.iterator: object = None
        self.first_batch: object = None
        self.first_logs: object = None
        self.logs: object = None
        self._replayed: CallCounts | None = None
        self._replayed_logs: object = None
        self._way, self._draws_for_each_pass = Way.READ_ALL, False
        self._is_expected, self._unread_batches = False, 0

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
        leaps.offer(None)
        if self.is_attached:
            vars(self._fit.model)[self._attribute] = self.step

    def replay(self, counts: CallCounts, way: Way, last_logs: object = None) -> None:
        """A step that logs no metric ends its epoch with `last_logs`."""
        self._replayed, self._way, self._replayed_logs = counts, way, last_logs
        self._draws_for_each_pass = way is Way.READ_PASS and self.source.draws_for_each_pass

    def end_replay(self) -> None:
        self._replayed = self._replayed_logs = None

    def __call__(self, iterator: object) -> object:
        assert self.step is not None
        leaps.offer(None)
        if not self._is_expected:
            return self.step(iterator)
        self._is_expected = False
        self.counts.calls += 1
        if is_new_pass := iterator is not self.iterator:
            self.iterator, self._unread_batches = iterator, 0
        try:
            if self.counts.calls == 1:
                self._take_first_step(self.step, iterator)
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

    def digest_of_last_batch(self) -> str:
        """Empty, as a traced step reads its batches where they cannot be seen."""
        return ""

    def _count_leap(self, calls: int) -> None:
        self.counts.calls += calls
        self._leave_unread(calls)

    def _take_first_step(self, step: Callable[[object], object], iterator: object) -> None:
        model = self._fit.model
        is_keras_own = str(getattr(step, "__module__", "")).partition(".")[0] in ("keras", "tf_keras")
        # Any other step might read more than one batch.
        if self._attribute == "train_function" and is_keras_own and variables.steps_per_execution(model) == 1:
            self.first_batch, iterator = positions.take_batch(iterator)
        with tracing.watching(step, model.distribute_strategy, self._is_resuming):
            self.first_logs = self.logs = step(iterator)

    def _skip(self, replayed: CallCounts, is_new_pass: bool) -> None:
        self._leave_unread(1)
        if self._way is Way.READ_ALL or (is_new_pass and self._draws_for_each_pass):
            self._catch_up()
        if self.counts.calls in replayed.ran_out:
            raise StopIteration
        # Keras must still make each call at which the data ran out, and the last.
        needed = [each for each in (*replayed.ran_out, replayed.calls) if each > self.counts.calls]
        if needed and self._way is not Way.READ_ALL:
            batches = variables.steps_per_execution(self._fit.model)
            leaps.offer(leaps.Leap(min(needed) - self.counts.calls - 1, batches, self._count_leap))

    def _leave_unread(self, calls: int) -> None:
        if self._way in (Way.READ_PASS, Way.READ_ALL):
            self._unread_batches += calls * variables.steps_per_execution(self._fit.model)

    def _catch_up(self) -> None:
        with contextlib.suppress(*_NO_MORE_DATA):
            while self._unread_batches:
                began = time.monotonic()
                if not positions.skip_batch(self.iterator):
                    break
                self._unread_batches -= 1
                activity.beat()
                self._on_reread(time.monotonic() - began)
        self._unread_batches = 0
