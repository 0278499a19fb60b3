"""What a `fit`'s callbacks have learnt since training began."""

from __future__ import annotations

import inspect
import logging
import os
import re
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator

import keras
import keras_tuner
import numpy as np
import tensorflow as tf

from tfx_flock.frameworks.keras import callbacks, values, variables
from tfx_flock.frameworks.keras.callback_files import CallbackFiles
from tfx_flock.jsonable import Json
from tfx_flock.recovery.checkpoint import CallbackPart, Checkpoint, Writer

_NO_STATE = (
    *variables.VARIABLES,
    *(os.PathLike, logging.Logger, re.Pattern, tf.data.Dataset, tf.summary.SummaryWriter, keras_tuner.Tuner),
)
"""Or none but variables, which are saved with the model's."""
_MAX_PATH = 255
_NOT_PLAIN: Json = {"not plain": True}


class CallbackState:
    """The state of one callback.

    Made before `on_train_begin`. Only attributes that change afterwards are saved, so a new path stays new.
    """

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self._callback, self._files = callback, CallbackFiles(callback)
        self._is_users = not callbacks.is_from_a_library(callback)
        self._first: dict[str, tuple[object, Json]] = {}
        self._first_outside: dict[str, Json] = {}
        self._own_files: dict[str, CallbackFiles] = {}

    def begin(self) -> None:
        attributes = callbacks.attributes(self._callback)
        self._first = {name: (value, _sketch(value)) for name, value in attributes.items()}
        self._first_outside = self._outside()
        held = {**self._outer(), **(attributes if self._is_users else {})}
        paths = {name: str(value) for name, value in held.items() if _is_local_path(value)}
        self._own_files = {name: CallbackFiles(None, path) for name, path in paths.items()}

    def holders(self) -> dict[str, object]:
        return (
            {}
            if callbacks.is_from_a_library(self._callback)
            else dict(sorted(callbacks.attributes(self._callback).items()))
        )

    def save(self, writer: Writer, outlasts_restart: Callable[[str], bool]) -> CallbackPart:
        callback, changed, lost, refilled = self._callback, {}, [], []
        for name, value in callbacks.attributes(callback).items():
            original, first = self._first.get(name, (None, _NOT_PLAIN))
            # A defaultdict, say, can be refilled but not made.
            can_be_made = type(value) is type(_bare(value)) or value is original
            if (sketch := _sketch(value)) == _NOT_PLAIN or not can_be_made:
                lost += [name] if self._is_users and not _has_no_state(value) else []
            elif sketch != first or (self._is_users and _is_small(value)):  # A repeated hook may change a small one.
                changed[name] = values.encode(_bare(value), writer.put)
                refilled += [name] * (value is original)
        for name, sketch in self._outside().items():
            lost += [name] * (sketch != self._first_outside.get(name, None if name.startswith("model.") else sketch))
        own_files = {name: files.save(writer, outlasts_restart) for name, files in self._own_files.items()}
        has_direction = getattr(callback, "monitor_op", None) is not None
        files = self._files.save(writer, outlasts_restart)
        return CallbackPart(changed, lost, files, has_direction, refilled, own_files)

    def restore(self, part: CallbackPart, checkpoint: Checkpoint, has_other_writers: bool) -> list[str]:
        """Returns what could not be restored."""
        gone = self._files.restore(part.files, checkpoint, has_other_writers)
        for name, files in self._own_files.items():
            gone += files.restore(part.own_files.get(name, []), checkpoint, has_other_writers)
        if part.has_direction:
            callbacks.choose_direction(self._callback)
        own = vars(self._callback)
        for name, encoded in part.attributes.items():
            value = values.decode(encoded, checkpoint.get)
            own[name] = _refilled(own.get(name), value) if name in part.refilled else value
        return [*part.lost, *gone]

    def _outer(self) -> dict[str, object]:
        callback = self._callback
        classes = [kind for kind in type(callback).__mro__[:-1] if not callbacks.is_library_class(kind)]
        members = [item for kind in classes for item in vars(kind).items() if not item[0].startswith("__")]
        members += [item for item in vars(callback).items() if inspect.isroutine(item[1])]
        found = {name: value for name, value in members if not inspect.isroutine(value)}
        for name, hook in members:
            found |= dict(_outer_variables(hook)) if inspect.isfunction(hook) else {}
            found |= {name: hook.__self__} if inspect.ismethod(hook) and hook.__self__ is not callback else {}
        return found

    def _outside(self) -> dict[str, Json]:
        """What its hooks can change that is not its own, and so can only be reported."""
        callback = self._callback
        sketches = {name: _sketch_of_object(value) for name, value in self._outer().items()}
        if self._is_users or isinstance(callback, callbacks.LAMBDAS):
            added = ((f"model.{name}", _sketch(value)) for name, value in callbacks.added_to(callback.model).items())
            sketches |= {name: sketch for name, sketch in added if sketch != _NOT_PLAIN}
        return sketches


def by_name(callback_list: keras.callbacks.CallbackList) -> dict[str, CallbackState]:
    """Not by position, as only the chief may have some of them."""
    states, counts = {}, Counter[str]()
    for callback in callbacks.members(callback_list):
        if not isinstance(callback, callbacks.PROGRESS_BARS):
            counts[kind := type(callback).__name__] += 1
            states[kind if counts[kind] == 1 else f"{kind} {counts[kind]}"] = CallbackState(callback)
    return states


def _outer_variables(function: Callable[..., object]) -> Iterator[tuple[str, object]]:
    try:
        outer = inspect.getclosurevars(function)
    except ValueError:  # One of them has no value yet.
        return
    yield from (*outer.nonlocals.items(), *outer.globals.items())


def _bare(value: object) -> object:
    return dict(value) if isinstance(value, dict) else list(value) if isinstance(value, list) else value


def _sketch(value: object) -> Json:
    try:
        return repr(values.encode(_bare(value), lambda data: str(zlib.crc32(data))))  # As text, NaN equals NaN.
    except values.NotPlain:
        return _NOT_PLAIN


def _sketch_of_object(value: object) -> Json:
    if (
        not variables.is_users(value.__class__)
        or variables.is_holder(value)
        or isinstance(value, (*_NO_STATE, *callbacks.ANY))
    ):
        return _sketch(value)
    return [_sketch(each) for each in getattr(value, "__dict__", {}).values()]


def _refilled(present: object, value: object) -> object:
    if isinstance(present, list) and isinstance(value, list):
        present[:] = [_refilled(old, new) for old, new in zip(present, value, strict=False)] + value[len(present) :]
    elif isinstance(present, dict) and isinstance(value, dict):
        items = [(key, _refilled(present.get(key), item)) for key, item in value.items()]
        present.clear()
        for key, item in items:
            present[key] = item
    elif isinstance(present, set) and isinstance(value, set):
        present.clear()
        present.update(value)
    elif isinstance(present, deque) and isinstance(value, deque):
        present.clear()
        present.extend(value)
    elif isinstance(present, np.ndarray) and isinstance(value, np.ndarray) and _can_hold(present, value):
        present[...] = value
    else:
        return value
    return present


def _can_hold(array: np.typing.NDArray[np.generic], value: np.typing.NDArray[np.generic]) -> bool:
    return array.flags.writeable and (array.shape, array.dtype) == (value.shape, value.dtype)


def _is_small(value: object) -> bool:
    return isinstance(value, int | float | None) or (isinstance(value, list | dict | set | deque) and not value)


def _is_local_path(value: object) -> bool:
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isabs(value))
    return is_path and str(value).isprintable() and len(str(value)) < _MAX_PATH


def _has_no_state(value: object) -> bool:
    if isinstance(value, list | tuple | deque | dict):
        items = value.values() if isinstance(value, dict) else value
        return all(map(_has_no_state, items))
    is_code = inspect.isroutine(value) or inspect.ismodule(value) or inspect.isclass(value)
    return is_code or isinstance(value, _NO_STATE) or variables.is_holder(value)
