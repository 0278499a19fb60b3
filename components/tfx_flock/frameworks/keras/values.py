"""Plain Python values and arrays as JSON, with their types, so that nothing stored is ever unpickled."""

from __future__ import annotations

import base64
import datetime
import functools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path, PosixPath
from typing import Any, cast

import numpy as np
import tensorflow as tf

from tfx_flock import jsonable
from tfx_flock.frameworks.jax import arrays as jax_arrays
from tfx_flock.frameworks.torch import tensors as torch_tensors
from tfx_flock.jsonable import Json

Put = Callable[[memoryview], str]
"""Keeps large bytes elsewhere, and returns their name."""
Get = Callable[[str], bytes]

_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_MAPPINGS: dict[str, Callable[[], dict[Any, Any]]] = {
    "dict": dict,
    "Counter": Counter,
    "OrderedDict": OrderedDict,
    **{f"defaultdict of {name}": functools.partial(defaultdict, kind) for name, kind in _FACTORIES.items()},
}
_TRACKING = ("keras", "tensorflow")
"""Their lists and dicts stand in for plain ones that were given to a layer."""
_INLINE_BYTES = 1024
_OTHER_ARRAYS = {"jax": jax_arrays, "torch": torch_tensors}


class NotPlain(Exception):
    """The error for a value that cannot be stored without pickling it."""


def _inline(data: memoryview) -> str:
    return base64.b64encode(data).decode()


def encode(value: object, put: Put) -> Json:
    """Raises NotPlain."""
    try:
        return _encode(value, put)
    except (RuntimeError, TypeError, ValueError):  # It holds itself, or another thread has changed it.
        raise NotPlain from None


def _encode(value: object, put: Put) -> Json:
    kind = type(value)
    if kind in (type(None), bool, int, float, str):
        return cast(Json, value)
    if isinstance(value, list | tuple | set | frozenset) and (name := _name_of(value)) in _CONTAINERS:
        return [name, [_encode(item, put) for item in value]]
    if isinstance(value, dict) and (name := _name_of(value)) in _MAPPINGS:
        if any(map(torch_tensors.is_array, value)):  # As in an optimizer's state. A copy would be another key.
            raise NotPlain
        return [name, [_encode(item, put) for item in list(value.items())]]
    if kind in (bytes, PosixPath, datetime.datetime, datetime.timedelta):
        return [kind.__name__, _as_text(value)]
    if isinstance(value, deque):
        return ["deque", [_encode(item, put) for item in value], value.maxlen]
    for library, arrays in _OTHER_ARRAYS.items():
        if arrays.is_array(value):
            about, data = arrays.to_bytes(value)
            return [library, about, *_stored(data, put)]
    is_tensor = isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value) and value.dtype.is_numpy_compatible
    if not (is_tensor or kind is np.ndarray or isinstance(value, np.generic)):
        raise NotPlain
    array = np.asarray(value.numpy() if isinstance(value, tf.Tensor) else value)
    if array.dtype.hasobject or (is_tensor and array.dtype.kind == "S"):
        raise NotPlain
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    form = "tensor" if is_tensor else "array" if kind is np.ndarray else "scalar"
    dtype = array.dtype.name if array.dtype.kind == "V" else array.dtype.str  # bfloat16 has only a name.
    return [form, dtype, list(array.shape), *_stored(data, put)]


def _stored(data: memoryview, put: Put) -> tuple[bool, str]:
    is_small = data.nbytes <= _INLINE_BYTES
    return is_small, _inline(data) if is_small else put(data)


def _name_of(container: object) -> str:
    kind = type(container)
    if isinstance(container, defaultdict) and (factory := container.default_factory) in _FACTORIES.values():
        return f"{kind.__name__} of {cast(type, factory).__name__}"
    if kind.__module__.partition(".")[0] in _TRACKING:
        return next((each.__name__ for each in (list, dict, set) if isinstance(container, each)), "")
    return kind.__name__ if kind.__module__ in ("builtins", "collections") else ""


def _as_text(value: object) -> str:
    if isinstance(value, datetime.timedelta):
        return str(value // datetime.timedelta(microseconds=1))
    return value.hex() if isinstance(value, bytes) else str(value)


def decode(encoded: Json, get: Get, like: object = None) -> object:
    """An array of JAX's is placed on the devices as `like` is."""
    match encoded:
        case [str(library), dict(about), bool(is_small), str(content)]:
            return _OTHER_ARRAYS[library].from_bytes(
                about, base64.b64decode(content) if is_small else get(content), like
            )
        case ["bytes", str(text)]:
            return bytes.fromhex(text)
        case ["PosixPath", str(text)]:
            return Path(text)
        case ["datetime", str(text)]:
            return datetime.datetime.fromisoformat(text)
        case ["timedelta", str(text)]:
            return datetime.timedelta(microseconds=int(text))
        case [str(kind), list(items)] if kind in _MAPPINGS:
            mapping = _MAPPINGS[kind]()
            for key, item in (cast(tuple[object, object], decode(each, get)) for each in items):
                mapping[key] = item
            return mapping
        case ["deque", list(items), int() | None as limit]:
            return deque((decode(item, get) for item in items), limit)
        case [str(kind), list(items)]:
            return _CONTAINERS[kind](decode(item, get) for item in items)
        case [str(form), str(dtype), shape, bool(is_small), str(content)]:
            data = base64.b64decode(content) if is_small else get(content)
            array = np.frombuffer(data, dtype).reshape(jsonable.load(list[int], shape)).copy()
            return tf.constant(array) if form == "tensor" else array if form == "array" else array[()]
    return encoded
