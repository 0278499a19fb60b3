"""Collects a call's fingerprint: what it is given, what it starts from, and what its step computes."""

from __future__ import annotations

import contextlib
import datetime
import inspect
import os
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import cast

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tfx_flock.frameworks.keras.reachable import Kind, Reach
from tfx_flock.frameworks.keras.variable import Variable
from tfx_flock.frameworks.tensorflow import contents, datasets, graphs
from tfx_flock.recovery.checkpointer import Code
from tfx_flock.recovery.fingerprint import Fingerprint, digest, sketch

_ROWS = ("x", "y", "sample_weight")
_NO_PART_OF_A_CALL = ("self", "callbacks", "verbose")
_SCHEDULES = (keras.optimizers.schedules.LearningRateSchedule, tf_keras.optimizers.schedules.LearningRateSchedule)
_OF_ONE_PROCESS = re.compile(r"/|(\d\D*){4}")
"""Text such as a path, a date or a run's id."""
_COUNTS_BATCHES = re.compile(r"(train|test|predict)_counter$")
_UNIX_TIMES, _IMPORTED_AT = (1e9, 1e10), time.monotonic()
_LONGEST_ORDERED = 64
"""A longer list is taken as data, whose order may have no seed."""


class Facts:
    """The facts about one call. Those that take long and do not change are worked out when first asked for."""

    def __init__(self) -> None:
        self._found, self._deferred = Fingerprint(), deque[Callable[[], None]]()

    def fingerprint(self) -> Fingerprint:
        while self._deferred:
            self._deferred.popleft()()
        return self._found

    def add(self, phrase: str, value: object) -> None:
        self._found.digests[phrase] = digest(_lasting(value))

    def add_modules(self, code: Code) -> None:
        def add() -> None:
            self._found.digests |= code.facts()

        self._deferred.append(add)

    def add_arguments(self, arguments: Mapping[str, object]) -> None:
        given = {name: each for name, each in arguments.items() if name not in (*_ROWS, *_NO_PART_OF_A_CALL)}
        rows = [arguments.get(name) for name in _ROWS]
        data = {f"its argument {name}": each for name, each in given.items()}
        data["its training data"] = rows[0] if isinstance(rows[0], tf.data.Dataset) else rows
        self.add("which arguments it has", sorted(given))

        def add() -> None:
            data["the rows that it holds out"] = datasets.held_out(rows, cast(float, given.get("validation_split")))
            for phrase, each in data.items():
                content = contents.ContentDigest(each)
                self._found.digests[phrase], self._found.sketches[phrase] = content.text, content.sketches

        self._deferred.append(add)

    def add_variables(self, phrase: str, found: Mapping[str, Variable]) -> None:
        """Keras resets its metrics and its counters of batches at times of its own."""
        for path, each in found.items():
            if not (each.is_in_metric or _COUNTS_BATCHES.search(path) or each.dtype == tf.string):
                self._found.sketches[f"{phrase} {path}"] = [sketch(graphs.to_array(each.value()))]

    def add_values(self, reach: Reach, names_inputs: bool = False) -> None:
        found = digests_of(reach, names_inputs)
        self._found.digests |= {f"the value of {path}": text for path, text in found.items()}

    def add_optimizer(self, phrase: str, optimizer: keras.Optimizer) -> None:
        with contextlib.suppress(NotImplementedError, AttributeError):
            settings = {name: each for name, each in optimizer.get_config().items() if name != "name"}
            self.add(phrase, [type(optimizer).__name__, settings])

    def add_graph(self, phrase: str, graph: tf.Graph) -> None:
        def add() -> None:
            found = graphs.GraphDigest(graph)
            self._found.digests[phrase] = found.text
            self._found.sketches[f"a constant in {phrase}"] = found.sketches

        self._deferred.append(add)


def of_data(arguments: Mapping[str, object]) -> Fingerprint:
    """Of those arguments of `fit` that hold arrays or datasets, by their names."""
    found, split = Fingerprint(), cast(float, arguments.get("validation_split"))
    held_out = datasets.held_out([arguments.get(name) for name in _ROWS], split)
    for name, data in {**arguments, "validation_split": held_out}.items():
        if isinstance(data, tf.data.Dataset) or any(map(datasets.is_array, tf.nest.flatten(data))):
            content = contents.ContentDigest(data, may_be_rounded=True)
            found.digests[name], found.sketches[name] = content.text, content.sketches
    return found


def digests_of(reach: Reach, names_inputs: bool) -> dict[str, str]:
    """By path. Of a value that is not plain, only the kind counts: what it holds has paths of its own.

    With `names_inputs`, a path or a date may say what to train on, and so it counts.
    """
    return {
        ".".join(key): digest(_lasting(slot.value, names_inputs) if slot.kind is Kind.PLAIN else _kind(slot.value))
        for key, slot in reach.slots.items()
    }


def _lasting(value: object, names_inputs: bool = False) -> object:
    """A value as JSON, without what is new in every process."""
    if isinstance(value, float | np.floating):
        # Rounded, as the same rows in another order give slightly different sums.
        return None if _is_time(float(value)) else f"{value:.4g}"
    if isinstance(value, int | np.integer):
        return None if value == os.getpid() or _is_time(int(value)) else int(value)
    if names_inputs and isinstance(value, str | bytes | os.PathLike | datetime.datetime):
        return graphs.without_temporary_names(value).hex()
    if isinstance(value, str):
        return None if _OF_ONE_PROCESS.search(value) else value
    if datasets.is_array(value):
        return contents.of_arrays([value])
    if not isinstance(value, list | tuple | deque | set | frozenset | dict):
        return _kind(value)
    items = [_lasting(each, names_inputs) for each in (value.items() if isinstance(value, dict) else value)]
    return sorted(items, key=str) if isinstance(value, set | frozenset) or len(items) > _LONGEST_ORDERED else items


def _kind(value: object) -> object:
    if isinstance(value, _SCHEDULES):
        return [type(value).__name__, _lasting(vars(value))]
    if inspect.isfunction(value):
        return [value.__qualname__, value.__code__.co_firstlineno]
    return value.__name__ if inspect.isclass(value) or inspect.isbuiltin(value) else type(value).__name__


def _is_time(number: float) -> bool:
    """Whether it may be a reading of a clock."""
    if _UNIX_TIMES[0] < number < _UNIX_TIMES[1]:
        return True
    return _IMPORTED_AT <= number <= time.monotonic() and number != round(number, 4)
