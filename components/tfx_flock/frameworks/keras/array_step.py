"""Counts and replays the steps of a Keras model on JAX or PyTorch, whose loops read their data in Python."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import cast

import numpy as np
import tensorflow as tf

from tfx_flock.frameworks.keras import backends
from tfx_flock.frameworks.keras.counted_step import CountedStep
from tfx_flock.frameworks.tensorflow import contents, datasets, graphs


class ArrayStep(CountedStep):
    """A `CountedStep` for `step(batches)` on PyTorch, and for `step(state, iterator)` on JAX.

    A replay reads every batch again, as nothing can tell what the reading changes.
    """

    _last_batch: object = None
    _returned_at = 0.0

    def __call__(self, *arguments: object) -> object:
        assert self.step is not None
        if not self._is_expected:
            return self.step(*arguments)
        self._is_expected = False
        self.counts.calls += 1
        is_replayed = self._replayed is not None and self.counts.calls > 1
        if backends.of(self._fit.model) == "torch":
            self._note(cast(list[object], arguments[0])[0])
            self._end_call(self.logs if is_replayed else self.step(*arguments), is_replayed)
            return self.logs
        state, batches = arguments[0], map(self._note, cast(Iterator[object], arguments[1]))
        if not is_replayed:
            logs, state = cast(tuple[object, object], self.step(state, batches))
        elif list(itertools.islice(batches, self._fit.model.steps_per_execution)):
            logs = self.logs
        else:
            raise StopIteration
        self._end_call(logs, is_replayed)
        return self.logs, state

    def digest_of_last_batch(self) -> str:
        return contents.digest_of_batch(_as_numpy(self._last_batch))

    def _note(self, batch: object) -> object:
        if self._last_batch is None and self._fit.model.steps_per_execution == 1:
            self.first_batch = _as_numpy(batch)
        self._last_batch = batch
        return batch

    def _end_call(self, logs: object, is_replayed: bool) -> None:
        self.logs = logs if self._replayed_logs is None else self._replayed_logs
        if self.counts.calls == 1:
            self.first_logs = logs
        elif is_replayed and self._attribute == "train_function":  # That time includes the validation's.
            self._on_reread(time.monotonic() - self._returned_at)
        self._returned_at = time.monotonic()


def _as_numpy(batch: object) -> object:
    """A copy, in which the parts that NumPy cannot hold are None."""

    def convert(part: object) -> np.ndarray | None:
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            if datasets.is_array(part):
                array = np.array(graphs.to_array(part))
                return array.astype("float32") if array.dtype.kind == "V" else array
        return None

    converted = tf.nest.map_structure(convert, batch)
    return tuple(converted) if isinstance(converted, list) else converted  # A DataLoader gives (x, y) as a list.
