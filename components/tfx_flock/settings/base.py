"""What all settings share: type checks, readable errors and a JSON form."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import functools
import json
import math
import os
import typing
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import pydantic

from tfx_flock.errors import ConfigError

_S = TypeVar("_S", bound="Settings")

WEEK = 7 * 24 * 3600.0
MAX_REPLICAS = 1000


def suggest(word: str, known: Iterable[str]) -> str:
    """The closing sentence of an error about a misspelt name."""
    names = sorted(known)
    close = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(names)}."


def parse_object(text: str, what: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise ConfigError(f"{what} is not valid JSON ({error}). Make it with .to_json().") from None
    if not isinstance(fields, dict):
        raise ConfigError(f"{what} is {text[:80]}. It must be a JSON object; make it with .to_json().")
    return fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    def __post_init__(self) -> None:
        for name, (hint, checker) in _field_types(type(self)).items():
            value = _plain(getattr(self, name))
            if type(value).__name__ == "RuntimeParameter":
                self._refuse(name, "Pipelines substitute whole settings only: pass one RuntimeParameter of JSON")
            if not _fits(value, hint, checker):
                self._refuse(name, f"It must be of type {self.__dataclass_fields__[name].type}")
            # A copy, so that later changes to the user's dict cannot reach a checked setting.
            object.__setattr__(self, name, copy.deepcopy(value))
        self._check()

    def to_json(self) -> str:
        """The text to give a runtime parameter that stands for these settings."""
        return json.dumps(self._as_dict(), sort_keys=True)

    @classmethod
    def from_json(cls: type[_S], text: str) -> _S:
        return cls._from_dict(parse_object(text, cls.__name__))

    def _as_dict(self) -> dict[str, Any]:
        return {
            name: value._as_dict() if isinstance(value := getattr(self, name), Settings) else value  # noqa: SLF001
            for name in _field_types(type(self))
            if getattr(self, name) is not None
        }

    @classmethod
    def _from_dict(cls: type[_S], fields: Mapping[str, Any]) -> _S:
        types = _field_types(cls)
        values = {}
        for name, value in fields.items():
            if name not in types:
                raise ConfigError(f"{cls.__name__} has no setting {name!r}. {suggest(name, types)}")
            nested = _nested_class(types[name][0])
            values[name] = nested._from_dict(value) if nested and isinstance(value, dict) else value  # noqa: SLF001
        try:
            return cls(**values)
        except TypeError as error:
            raise ConfigError(str(error).replace(".__init__()", "")) from None

    def _check(self) -> None:
        """Checks the values, once their types are known to be right."""

    def _refuse(self, name: str, rule: str) -> typing.NoReturn:
        value = getattr(self, name)
        # The values of a mapping may be credentials.
        shown = f"<keys {list(value)}>" if isinstance(value, dict) else repr(value)
        raise ConfigError(f"{type(self).__name__}({name}={shown}): {rule}.")

    def _between(self, name: str, low: float, high: float) -> None:
        value = getattr(self, name)
        if value is not None and not low <= value <= high:
            self._refuse(name, f"It must be from {low:g} to {high:g}")

    def _seconds(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                self._refuse(name, "It must be a positive number of seconds")

    def _not_blank(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and (not value or value != value.strip()):
                self._refuse(name, "It must not be empty, or start or end with a space")


def _plain(value: Any) -> Any:
    """With paths as text, and NumPy's scalars as Python's."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value


def _field_types(cls: type) -> dict[str, tuple[Any, pydantic.TypeAdapter[Any] | None]]:
    return _read_field_types(typing.cast(Any, cls))


@functools.cache
def _read_field_types(cls: Any) -> dict[str, tuple[Any, pydantic.TypeAdapter[Any] | None]]:
    hints = typing.get_type_hints(cls)
    fields = {field.name: hints[field.name] for field in dataclasses.fields(cls)}
    return {name: (hint, None if _nested_class(hint) else pydantic.TypeAdapter(hint)) for name, hint in fields.items()}


def _nested_class(hint: Any) -> type[Settings] | None:
    for option in typing.get_args(hint):
        if dataclasses.is_dataclass(option):
            return typing.cast(type[Settings], option)
    return None


def _fits(value: object, hint: Any, checker: pydantic.TypeAdapter[Any] | None) -> bool:
    if checker is None:
        return isinstance(value, hint)
    try:
        checker.validate_python(value, strict=True)
        json.dumps(value)
    except (pydantic.ValidationError, TypeError):
        return False
    return True
