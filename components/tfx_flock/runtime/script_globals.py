"""The global variables that a function reads.

A replica imports the function's file afresh, so it would not see what the caller has changed in them since.
"""

from __future__ import annotations

import argparse
import dataclasses
import dis
import enum
import hashlib
import inspect
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from tfx_flock.errors import ConfigError
from tfx_flock.frameworks.keras.variables import is_users_file

SCALARS = (str, bytes, int, float, type(None), PurePath, enum.Enum)
ADVICE = "Pass the value in custom_config, or use backend=Local(in_process=True)."
_DEPTH = 5


@dataclasses.dataclass(frozen=True)
class Global:
    """One variable of one of the user's modules."""

    namespace: Mapping[str, object]
    name: str

    @property
    def value(self) -> object:
        return self.namespace[self.name]

    @property
    def digest(self) -> str:
        return hashlib.sha256(_describe(self.value, _DEPTH).encode(errors="replace")).hexdigest()[:16]


def reached_by(function: object) -> dict[str, Global]:
    """Also through the user's other functions, classes and modules. Those of other modules have a dotted name."""
    home = getattr(inspect.unwrap(function), "__globals__", None)  # type: ignore[arg-type]
    found: dict[str, Global] = {}
    pending, seen = [function], set()
    while pending:
        if id(thing := pending.pop()) in seen:
            continue
        seen.add(id(thing))
        pending += _parts(thing)
        for each in _read_by(thing) if inspect.isfunction(thing) and is_users_file(thing.__code__.co_filename) else ():
            found[each.name if each.namespace is home else f"{each.namespace['__name__']}.{each.name}"] = each
            pending.append(each.value)
    return found


def check(function: object, callers: Mapping[str, str]) -> None:
    """Raises ConfigError unless the function would read here what it would have read in the caller."""
    own = reached_by(function)
    if differing := [name for name, digest in callers.items() if name not in own or own[name].digest != digest]:
        raise ConfigError(
            f"The global variable {differing[0]} has another value in the calling process than when a replica imports "
            f"its file, so your function would not see the value that you gave it.\n{ADVICE} "
            "If it is meant to differ, work it out inside the function."
        )


def _parts(thing: object) -> list[object]:
    """What may hold further code of the user's."""
    if inspect.isclass(thing):
        return [*vars(thing).values(), *thing.__bases__] if is_users_file(_file_of(thing)) else []
    if isinstance(thing, property):
        return [thing.fget]
    wrapped = inspect.getattr_static(thing, "__wrapped__", None)
    return [thing.__func__ if isinstance(thing, staticmethod | classmethod) else wrapped, type(thing)]


def _file_of(kind: type) -> str | None:
    return getattr(inspect.getmodule(kind), "__file__", None)


def _read_by(function: types.FunctionType) -> Iterator[Global]:
    for code in _with_inner(function.__code__):
        names = {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        for name in sorted(filter(_is_users_name, names & function.__globals__.keys())):
            yield (found := Global(function.__globals__, name))
            if inspect.ismodule(module := found.value) and is_users_file(vars(module).get("__file__")):
                attributes = (each for each in code.co_names if each in vars(module) and _is_users_name(each))
                yield from (Global(vars(module), each) for each in attributes)


def _is_users_name(name: str) -> bool:
    """Not `__name__`, and not what pytest adds when it rewrites assertions."""
    return name.isidentifier() and not name.startswith("__")


def _with_inner(code: types.CodeType) -> list[types.CodeType]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [code, *(deeper for each in inner for deeper in _with_inner(each))]


def _describe(value: object, depth: int) -> str:
    """Settings are described whole, and other things by their type and shape."""
    if isinstance(value, SCALARS):
        return repr(value)
    if depth and isinstance(value, dict):
        return str(sorted(f"{_describe(key, 0)}: {_describe(each, depth - 1)}" for key, each in value.items()))
    if depth and isinstance(value, list | tuple | set | frozenset):
        described = [_describe(each, depth - 1) for each in value]
        return str(described if isinstance(value, list | tuple) else sorted(described))
    if depth and _is_settings(value):
        public = {name: each for name, each in vars(value).items() if not name.startswith("_")}
        return _describe(public, depth)
    if inspect.isfunction(value) or inspect.isclass(value):
        return value.__qualname__
    shape = getattr(value, "shape", None) if type(value).__name__ in ("ndarray", "DataFrame", "Series") else ""
    return f"{type(value).__name__}{shape}"


def _is_settings(value: object) -> bool:
    kind = value if inspect.isclass(value) else type(value)
    is_plain = is_users_file(_file_of(kind)) and (kind.__bases__ == (object,) or dataclasses.is_dataclass(kind))
    return isinstance(value, argparse.Namespace | types.SimpleNamespace) or (is_plain and hasattr(value, "__dict__"))
