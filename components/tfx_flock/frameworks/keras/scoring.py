"""Scores a model in the middle of a `fit`, and leaves no trace on that fit."""

from __future__ import annotations

import contextlib
import math
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfx_flock.frameworks.keras import backends, python_state, reachable, side_effects, variables
from tfx_flock.frameworks.tensorflow import datasets, tracing

_DEFAULT_BATCH_SIZE = 32
_FEWEST_ORDERED_BATCHES = 8
_lengths: weakref.WeakKeyDictionary[tf.data.Dataset, int] = weakref.WeakKeyDictionary()


class CannotScore(Exception):
    """The fit cannot be scored without changing it. The message says why."""


class Scorer:
    """Evaluates a model on a part of the validation data in a fit's `arguments`."""

    def __init__(self, model: keras.Model, arguments: Mapping[str, Any]) -> None:
        self._model, self._arguments = model, arguments
        self._step: object = None
        self._dataset: tf.data.Dataset | None = None

    def score(self, batches: int) -> dict[str, float]:
        """The `val_` logs of about so many batches."""
        rows = self._rows(min(batches, self._arguments.get("validation_steps") or batches))
        if self._model.run_eagerly or tf.config.functions_run_eagerly():
            raise CannotScore("it runs eagerly, so scoring might change what its Python code keeps")
        with self._undone(), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # Keras's, when data of unknown length ends.
            logs = self._model.evaluate(**rows, verbose=0, return_dict=True)
        return {f"val_{name}": value for name, value in logs.items()}

    def _rows(self, batches: int) -> dict[str, object]:
        given, skipped = self._arguments.get("validation_data"), 0.0
        if isinstance(given, tf.data.Dataset):
            return {"x": self._sample(given, batches)}
        if given is None and (split := self._arguments.get("validation_split")):
            given, skipped = [self._arguments.get(name) for name in ("x", "y", "sample_weight")], 1 - split
        if given is None:
            raise CannotScore("it has no validation data")
        parts = dict(
            zip(("x", "y", "sample_weight"), given if isinstance(given, tuple | list) else [given], strict=False)
        )
        arrays = [leaf for leaf in tf.nest.flatten(parts) if leaf is not None]
        if not all(hasattr(array, "shape") for array in arrays):
            raise CannotScore("its validation data is no array or tf.data.Dataset, so reading it might change it")
        size = self._arguments.get("validation_batch_size") or self._arguments.get("batch_size") or _DEFAULT_BATCH_SIZE
        first = int(arrays[0].shape[0] * skipped)
        # From all over, as arrays are often sorted by their label.
        spread = slice(first, None, math.ceil((arrays[0].shape[0] - first) / (batches * size)))
        return {**tf.nest.map_structure(lambda a: None if a is None else a[spread], parts), "batch_size": size}

    def _sample(self, given: tf.data.Dataset, batches: int) -> tf.data.Dataset:
        """From end to end, unless it is shuffled: data is often sorted by its label."""
        if datasets.has_outside_state(given):
            raise CannotScore("its validation data runs Python code or shares state, so reading it might change it")
        self._dataset = datasets.independent_copy(given) if self._dataset is None else self._dataset
        if datasets.is_shuffled(given):
            return self._dataset.take(batches)
        steps = self._arguments.get("validation_steps") or 0
        whole = self._dataset.take(steps) if steps else self._dataset
        if not steps and (steps := int(whole.cardinality())) < 0:
            steps = _lengths[given] = _lengths.get(given) or sum(1 for _ in whole)
        stride = max(1, steps // max(batches, _FEWEST_ORDERED_BATCHES))
        return whole.shard(stride, stride // 2)

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        """It has a step of its own, since a seeded op keeps its state in the step that holds it."""
        model, own = self._model, vars(self._model)
        backends.attach_state(model)
        found = variables.VariableIndex().add({"model": model})
        found.add_used("training", getattr(own["train_function"], "state", tracing.StepState()))
        replaced = {name: own[name] for name in ("test_function", "history") if name in own}
        own["test_function"] = self._step
        in_python: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if backends.of(model) == "torch":  # It runs the model's Python code for every batch.
            in_python = python_state.undone(lambda: reachable.of_parts(variables.parts(model)))
        try:
            with in_python, side_effects.undone(model, found.variables.values(), self._arguments.get("x")):
                yield
        finally:
            self._step = own["test_function"]
            own.update(replaced)
