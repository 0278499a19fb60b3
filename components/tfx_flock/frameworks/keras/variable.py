"""One variable of TensorFlow or of either Keras, on any backend, read and set as bytes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tfx_flock.compat.names import State

METRICS = (keras.Metric, tf_keras.metrics.Metric)
_SMALL_BYTES, _PART_BYTES = 2**20, 2**23


@dataclass(frozen=True)
class Variable:
    """A variable of TensorFlow or of either Keras, with or without a strategy, which can be read and set as bytes."""

    given: tf.Variable
    """As user code holds it."""
    copies: list[tf.Variable]
    """One for each of this worker's devices."""
    is_per_replica: bool
    """Whether the copies differ, as a metric's totals do."""
    holder: object = None
    """The innermost optimizer or metric on the way to it."""

    @classmethod
    def of(cls, given: tf.Variable, holder: object = None) -> Variable:
        if isinstance(given, keras.Variable) and keras.backend.backend() != "tensorflow":
            return ArrayVariable(given, [given], False, holder)
        value = given.value if isinstance(given, keras.Variable) else given
        value = State.uncast.of(value) if isinstance(value, State.autocast.get()) else value
        while isinstance(value, State.aggregating.get() | State.caching.get()):
            value = State.on_server.of(value)
        value = State.value_container.get()(value)
        if isinstance(value, tf.distribute.DistributedValues):
            return cls(given, list(value.values), value.synchronization == tf.VariableSynchronization.ON_READ, holder)
        return cls(given, [value], False, holder)

    @property
    def signature(self) -> str:
        first, count = self.copies[0], len(self.copies) if self.is_per_replica else 1
        return f"{count} {self.dtype.name}{first.shape}"

    @property
    def key(self) -> int:
        """The same for all objects that stand for this variable."""
        return id(self.copies[0].handle)

    @property
    def dtype(self) -> tf.DType:
        return tf.as_dtype(self.copies[0].dtype)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        values = [copy.read_value() for copy in self.copies]  # TensorFlow copies one only if it is then changed.
        try:
            yield
        finally:
            for copy, value in zip(self.copies, values, strict=True):
                copy.assign(value, read_value=False)

    @property
    def is_in_metric(self) -> bool:
        return isinstance(self.holder, METRICS)

    def value(self, copy: int = 0) -> tf.Tensor:
        """On a CPU these are the variable's own bytes, not a copy of them."""
        if self._is_large:
            _stop_copying_on_read(self.copies[copy])
        return self.copies[copy].read_value()

    def read(self, copy: int = 0) -> memoryview:
        if not self._has_fixed_size:
            return memoryview(tf.io.serialize_tensor(self.value(copy)).numpy())
        return memoryview(np.ascontiguousarray(self.value(copy)).reshape(-1).view(np.uint8))

    def write(self, data: IO[bytes], copy: int | None = None) -> None:
        first, targets = self.copies[0], self.copies if copy is None else [self.copies[copy]]
        if self._is_large:
            self._write_in_parts(data, targets)
            return
        if self._has_fixed_size:
            value = np.frombuffer(data.read(), first.dtype.as_numpy_dtype).reshape(first.shape)
        else:
            value = tf.io.parse_tensor(data.read(), first.dtype)
        for target in targets:
            with tf.device(target.device):
                target.assign(value, read_value=False)

    @property
    def is_small(self) -> bool:
        return not self._has_fixed_size or self._bytes <= _SMALL_BYTES

    @property
    def _has_fixed_size(self) -> bool:
        return bool(self.copies[0].dtype != tf.string and self.copies[0].shape.is_fully_defined())

    @property
    def _bytes(self) -> int:
        return int(self.copies[0].shape.num_elements() * self.copies[0].dtype.size)

    @property
    def _is_large(self) -> bool:
        return self._has_fixed_size and self._bytes > 2 * _PART_BYTES

    def _write_in_parts(self, data: IO[bytes], targets: Sequence[tf.Variable]) -> None:
        """In place, so that a large table is never in memory twice."""
        (length, *row_shape), dtype = self.copies[0].shape, self.copies[0].dtype.as_numpy_dtype
        row_bytes = self._bytes // length
        count = _PART_BYTES // row_bytes + 1
        for start in range(0, length, count):
            rows = np.frombuffer(data.read(count * row_bytes), dtype).reshape(-1, *row_shape)
            for target in targets:
                with tf.device(target.device):
                    tf.raw_ops.ResourceStridedSliceAssign(
                        ref=target.handle, begin=[start], end=[min(start + count, length)], strides=[1], value=rows
                    )
        for target in targets:
            _stop_copying_on_read(target)


@dataclass(frozen=True)
class ArrayVariable(Variable):
    """A variable of Keras on JAX or PyTorch. It runs no op of TensorFlow's, which would take the GPUs' memory."""

    @property
    def key(self) -> int:
        return id(self.given)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        value = keras.ops.copy(keras.ops.stop_gradient(self.given.value))
        try:
            yield
        finally:
            self.given.assign(value)

    def value(self, copy: int = 0) -> np.ndarray:
        return np.asarray(keras.ops.convert_to_numpy(self.given.value), self.dtype.as_numpy_dtype)

    def read(self, copy: int = 0) -> memoryview:
        return memoryview(np.ascontiguousarray(self.value()).reshape(-1).view(np.uint8))

    def write(self, data: IO[bytes], copy: int | None = None) -> None:
        self.given.assign(np.frombuffer(bytearray(data.read()), self.dtype.as_numpy_dtype).reshape(self.given.shape))

    @property
    def is_small(self) -> bool:
        return bool(math.prod(self.given.shape) * self.dtype.size <= _SMALL_BYTES)


def _stop_copying_on_read(variable: tf.Variable) -> None:
    """TensorFlow copies a variable for each read once it has had a sparse update, until the next such update."""
    with tf.device(variable.device):
        tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
