"""What all settings share: checks by pydantic, readable errors and a JSON form."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import json
import math
import os
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, TypeVar

import pydantic
from typing_extensions import Self

from tfx_flock.errors import ConfigError

_T = TypeVar("_T")

WEEK = 7 * 24 * 3600.0
MAX_REPLICAS = 1000


def rule(holds: Callable[[_T], object], text: str) -> pydantic.AfterValidator:
    def check(value: _T) -> _T:
        if not holds(value):
            raise ValueError(text)
        return value

    return pydantic.AfterValidator(check)


def between(low: float, high: float) -> pydantic.AfterValidator:
    def holds(value: float) -> bool:
        return low <= value <= high

    return rule(holds, f"It must be from {low:g} to {high:g}")


def matching(pattern: str, text: str) -> pydantic.AfterValidator:
    return rule(lambda value: re.fullmatch(pattern, str(value), re.ASCII), text)


Seconds = Annotated[float, rule(lambda value: 0 < value < math.inf, "It must be a positive number of seconds")]
Text = Annotated[
    str, rule(lambda value: value and value == value.strip(), "It must not be empty, or start or end with a space")
]


def suggest(word: str, known: Iterable[str]) -> str:
    """The closing sentence of an error about a misspelt name."""
    names = sorted(known)
    close = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(names)}."


def parse_object(text: str, what: str, advice: str = "Make it with .to_json().") -> dict[str, object]:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise ConfigError(f"{what} is not valid JSON ({error}). {advice}") from None
    if not isinstance(fields, dict):
        raise ConfigError(f"{what} is {text[:80]}. It must be a JSON object. {advice}")
    return fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of all settings, which are frozen and are checked when made."""

    def __post_init__(self) -> None:
        for name, hint in _hints(self.__class__).items():
            # A copy, so that later changes to the user's dict cannot reach a checked setting.
            object.__setattr__(self, name, value := _plain(getattr(self, name)))
            if type(value).__name__ == "RuntimeParameter":
                self._refuse(name, "Pipelines substitute whole settings only: pass one RuntimeParameter of JSON")
            if broken := _broken_rule(value, hint):
                self._refuse(name, broken)
        self._check()

    def to_json(self) -> str:
        """The text to give a runtime parameter that stands for these settings."""
        return json.dumps(self._as_dict(), sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls._from_dict(parse_object(text, cls.__name__))

    def _as_dict(self) -> dict[str, object]:
        return dataclasses.asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})

    @classmethod
    def _from_dict(cls, fields: Mapping[str, object]) -> Self:
        hints, values = _hints(cls), {}
        for name, value in fields.items():
            if name not in hints:
                raise ConfigError(f"{cls.__name__} has no setting {name!r}. {suggest(name, hints)}")
            nested = _nested_class(hints[name])
            values[name] = nested._from_dict(value) if nested and isinstance(value, dict) else value  # noqa: SLF001
        try:
            return cls(**values)
        except TypeError as error:
            raise ConfigError(str(error).replace(".__init__()", "")) from None

    def _check(self) -> None:
        """Checks how the values fit together, once each is known to be right."""

    def _refuse(self, name: str, broken: str) -> typing.NoReturn:
        value = getattr(self, name)
        # The values of a mapping may be credentials.
        shown = f"<keys {list(value)}>" if isinstance(value, dict) else repr(value)
        raise ConfigError(f"{type(self).__name__}({name}={shown}): {broken}.")


def _broken_rule(value: object, hint: object) -> str | None:
    try:
        if nested := _nested_class(hint):
            is_typed = isinstance(value, nested | None)
        else:
            _checker(hint).validate_python(value, strict=True)
            is_typed = bool(json.dumps(value))
    except pydantic.ValidationError as error:
        if broken := [str(found["ctx"]["error"]) for found in error.errors() if found["type"] == "value_error"]:
            return broken[0]
        is_typed = False
    except TypeError:
        is_typed = False
    return None if is_typed else f"It must be of type {_spelt(hint)}"


def _spelt(hint: object) -> str:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _spelt(options[0])
    if origin in (typing.Union, type(int | None)):
        return " | ".join(map(_spelt, options))
    return "None" if hint is type(None) else re.sub(r"<class '|'>|\b\w+\.(?=\w)", "", str(hint))


def _plain(value: object) -> object:
    """With paths as text, and NumPy's scalars as Python's."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value


def _hints_of_fields(kind: type) -> dict[str, object]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


_checker: Callable[[object], pydantic.TypeAdapter[object]] = functools.cache(pydantic.TypeAdapter)
_hints: Callable[[type], dict[str, object]] = functools.cache(_hints_of_fields)


def _nested_class(hint: object) -> type[Settings] | None:
    options = (
        option for option in typing.get_args(hint) if isinstance(option, type) and dataclasses.is_dataclass(option)
    )
    return typing.cast(type[Settings] | None, next(options, None))
