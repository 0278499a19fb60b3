"""Dataclasses to and from JSON: all that crosses between processes, or is stored, goes through here."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import TypeVar, cast

import pydantic

_T = TypeVar("_T")

Json = pydantic.JsonValue
JsonObject = dict[str, Json]


def dump(record: object) -> JsonObject:
    """Fields that hold their defaults are left out. Raises ValueError for a field that `load` would refuse."""
    return cast(
        JsonObject, _adapter(type(record)).dump_python(record, exclude_defaults=True, by_alias=True, warnings="error")
    )


def load(kind: type[_T], data: object) -> _T:
    """Fields that `kind` lacks are ignored, so that a later release can add some. Raises ValueError."""
    return cast(_T, _adapter(kind).validate_python(data))


def encode(record: object) -> bytes:
    return json.dumps(dump(record)).encode()


def decode(kind: type[_T], text: bytes) -> _T:
    """Strictly: the text "1" is no number. Raises ValueError."""
    return cast(_T, _adapter(kind).validate_json(text, strict=True))


def plain(value: _T) -> _T:
    """A copy that holds only JSON's types. NumPy's numbers become the Python numbers they equal."""
    return cast(_T, json.loads(json.dumps(value, default=_from_numpy)))


def _from_numpy(value: object) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} is not JSON")
    return value.tolist()


_adapter: Callable[[object], pydantic.TypeAdapter[object]] = functools.cache(pydantic.TypeAdapter)
