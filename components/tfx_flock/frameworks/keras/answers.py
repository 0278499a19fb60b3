"""A few rows of a fit's data, and what its model makes of them. A restored model must make the same."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import warnings
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tfx_flock.frameworks.keras import backends, python_state, random_state, side_effects, variables
from tfx_flock.frameworks.keras.reachable import Reach
from tfx_flock.frameworks.tensorflow import datasets, graphs, workers
from tfx_flock.frameworks.tensorflow.data_parallel.rows import resized
from tfx_flock.recovery import fingerprint
from tfx_flock.recovery.checkpoint import Answer, Checkpoint, Writer

ROWS, MAX_BYTES = 4, 16 * 2**20
_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor, np.ndarray)
ERROR = 1e-3
"""Another machine may round otherwise."""


class Answers:
    """Asks one model about the first rows of a batch, or else of `data`. Workers must ask at the same points.

    `reach` finds the model's Python values, which asking may change.
    """

    def __init__(self, model: keras.Model, batch: object, data: object, reach: Callable[[], Reach]) -> None:
        self._model, self._data, self._reach = model, data, reach
        self._given = None if batch is None else _first_inputs(batch)
        self._is_repeatable: bool | None = None

    def outputs(self) -> list[fingerprint.Sketch]:
        """Empty if the model cannot be called on its own, or draws random numbers when it is."""
        if self._rows is None or self._is_repeatable is False:
            return []
        outputs = self._ask(self._rows, 1 if self._is_repeatable else 2)
        is_repeatable = bool(outputs) and fingerprint.are_close(outputs[0], outputs[-1])
        self._is_repeatable = all(workers.of(self._model).all_gather(bool, is_repeatable))
        return outputs[0] if self._is_repeatable else []

    def save(self, outputs: list[fingerprint.Sketch], writer: Writer) -> Answer | None:
        rows = tf.nest.flatten(self._rows, expand_composites=True) if outputs else []
        parts = [_serialized(each) for each in rows]
        is_kept = parts and sum(map(len, parts)) <= MAX_BYTES
        return Answer([writer.put(memoryview(each)) for each in parts], outputs) if is_kept else None

    def agree_with(self, saved: Answer | None, checkpoint: Checkpoint) -> bool:
        is_unread = self._given is None and isinstance(self._data, tf.data.Dataset)
        if saved is None or (form := _inputs(self._data.element_spec) if is_unread else self._rows) is None:  # type: ignore[attr-defined]
            return True
        pairs = zip(saved.rows, tf.nest.flatten(form, expand_composites=True), strict=True)
        parts = [_parsed(checkpoint.get(name), own) for name, own in pairs]
        form = resized(form, None) if is_unread else form
        outputs = self._ask(tf.nest.pack_sequence_as(form, parts, expand_composites=True), 1)
        return bool(outputs) and fingerprint.are_close(saved.outputs, outputs[0], ERROR)

    @functools.cached_property
    def _rows(self) -> object:
        """A step under a strategy reads its batch where it cannot be seen, so the data is then read by a copy."""
        rows, data = self._given, self._data
        with contextlib.suppress(tf.errors.OpError, TypeError, ValueError):
            if rows is None and isinstance(data, tf.data.Dataset):
                rows = _first_inputs(datasets.first_batch(data))
            elif rows is None and all(map(datasets.is_array, tf.nest.flatten(data))):
                rows = tf.nest.map_structure(lambda each: graphs.to_array(each[:ROWS]), data)
                rows = tf.nest.map_structure(tf.constant, rows) if backends.of(self._model) == "tensorflow" else rows
        return rows if all(workers.of(self._model).all_gather(bool, rows is not None)) else None

    def _ask(self, rows: object, times: int) -> list[list[fingerprint.Sketch]]:
        """Empty if it cannot be asked. A layer that training has not called would be built by this."""
        model = self._model
        if not all(layer.built for layer in variables.layers(model) if not variables.is_metric(layer)):
            return []
        small = [each for each in variables.VariableIndex().add({"model": model}).variables.values() if each.is_small]
        with python_state.undone(self._reach), side_effects.undone(model, small, self._data), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            random_state.move_op_seeds()
            try:
                return [_sketches(model(rows, training=False)) for _ in range(times)]
            except Exception:
                logging.getLogger(__name__).debug("The model cannot be called on its own.", exc_info=True)
                return []


def _serialized(part: tf.Tensor | np.ndarray) -> bytes:
    if not isinstance(part, np.ndarray):
        return bytes(tf.io.serialize_tensor(part).numpy())
    np.save(file := io.BytesIO(), part, allow_pickle=False)
    return file.getvalue()


def _parsed(data: bytes, like: tf.Tensor | tf.TensorSpec | np.ndarray) -> tf.Tensor | np.ndarray:
    if isinstance(like, np.ndarray):
        return np.load(io.BytesIO(data), allow_pickle=False)
    return tf.io.parse_tensor(data, like.dtype)


def _inputs(batch: object) -> object:
    return batch[0] if isinstance(batch, tuple) and batch else batch


def _first_inputs(batch: object) -> object:
    are_tensors = all(isinstance(each, _TENSORS) for each in tf.nest.flatten(_inputs(batch)))
    return tf.nest.map_structure(_first_rows, _inputs(batch)) if are_tensors else None


def _first_rows(tensor: tf.Tensor) -> tf.Tensor:
    if not len(tensor.shape):
        return tensor
    if isinstance(tensor, tf.SparseTensor):
        return tf.sparse.slice(tensor, [0] * tensor.shape.rank, [ROWS, *tensor.dense_shape[1:]])
    return tensor[:ROWS]


def _sketches(outputs: object) -> list[fingerprint.Sketch]:
    arrays = (graphs.to_array(each) for each in tf.nest.flatten(outputs, expand_composites=True) if each is not None)
    return [fingerprint.sketch(array) for array in arrays if array.dtype.kind not in "OSU"]
