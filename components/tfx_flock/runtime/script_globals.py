"""The global variables that a function may read.

A replica imports the function's file afresh, so it would not see what the caller has changed in them since.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib.util
import inspect
import itertools
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from tfx_flock.errors import ConfigError
from tfx_flock.frameworks.keras.variables import is_users_file

SCALARS = (str, bytes, int, float, type(None), PurePath, enum.Enum)
ADVICE = "Pass the value in custom_config, or use backend=Local(in_process=True)."
_DEPTH, _ITEMS_FOLLOWED = 5, 1000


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
    """Through all of the user's code that it can get at. Those of other modules than its own have a dotted name."""
    home = vars(sys.modules[function.__module__]) if getattr(function, "__module__", None) in sys.modules else None
    found: dict[str, Global] = {}
    pending, seen = [function], {}
    modules: list[types.ModuleType] = []
    words: set[str] = set()

    def add(namespace: Mapping[str, object], names: set[str]) -> None:
        # Not `__name__`, and not what pytest adds when it rewrites assertions.
        for name in sorted(each for each in names & namespace.keys() if each.isidentifier() and each[:2] != "__"):
            if (key := name if namespace is home else f"{namespace.get('__name__')}.{name}") not in found:
                found[key] = Global(namespace, name)
                pending.append(namespace[name])

    while pending:
        if id(thing := pending.pop()) not in seen:
            seen[id(thing)] = thing
            pending += _parts(thing)
            if inspect.isfunction(thing) and is_users_file(thing.__code__.co_filename):
                steps = [step for code in _with_inner(thing.__code__) for step in dis.get_instructions(code)]
                words |= {step.argval for step in steps if isinstance(step.argval, str)}
                add(thing.__globals__, {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
                pending += _imported(steps, thing.__globals__.get("__package__"))
            elif inspect.ismodule(thing) and _is_users_module(thing):
                modules.append(thing)
        # A module can be handed on, so any word of any of this code may name one of its variables.
        for module in () if pending else modules:
            add(vars(module), words)
    return found


def check(home: types.ModuleType, callers: Mapping[str, str]) -> None:
    """Raises ConfigError unless the module's function would read here what it would have read in the caller."""
    for key, digest in callers.items():
        module, _, name = key.rpartition(".")
        namespace = vars(importlib.import_module(module) if module else home)
        if name not in namespace or Global(namespace, name).digest != digest:
            raise ConfigError(
                f"The global variable {key} has another value in the calling process than when a replica imports "
                f"its file, so your function would not see the value that you gave it.\n{ADVICE} "
                "If it is meant to differ, work it out inside the function."
            )


def _parts(thing: object) -> list[object]:
    """What may be, or hold, further code of the user's."""
    if isinstance(thing, dict | list | tuple | set):
        return list(itertools.islice(thing.values() if isinstance(thing, dict) else thing, _ITEMS_FOLLOWED))
    if inspect.isclass(thing):
        return [each for kind in _users_classes(thing) for each in vars(kind).values()]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, staticmethod | classmethod | types.MethodType):
        return [thing.__func__, getattr(thing, "__self__", None)]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    parts = [inspect.getattr_static(thing, "__wrapped__", None), type(thing)]
    if inspect.isfunction(thing) and is_users_file(thing.__code__.co_filename):
        parts += [thing.__defaults__, thing.__kwdefaults__]
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                parts.append(cell.cell_contents)
    return [*parts, *_attributes(thing).values()]


def _imported(steps: list[dis.Instruction], package: object) -> Iterator[object]:
    """The modules that these steps import, of those that the caller has imported already."""
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError, TypeError):
                name = importlib.util.resolve_name("." * level.argval + step.argval, str(package or ""))
                yield from (sys.modules.get(name), sys.modules.get(name.partition(".")[0]))


def _with_inner(code: types.CodeType) -> list[types.CodeType]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [code, *(deeper for each in inner for deeper in _with_inner(each))]


def _is_users_module(module: types.ModuleType) -> bool:
    """A package with no `__init__.py` has only a path."""
    return any(map(is_users_file, [vars(module).get("__file__"), *vars(module).get("__path__", ())]))


def _users_classes(kind: type) -> list[type]:
    """Its bases first."""
    homes = ((each, sys.modules.get(each.__module__)) for each in reversed(kind.__mro__))
    return [each for each, home in homes if is_users_file(getattr(home, "__file__", None))]


def _attributes(thing: object) -> dict[str, object]:
    """Of a class of the user's, an instance of one, or a namespace. Keras numbers its `name`s as it makes them."""
    classes = _users_classes(thing if inspect.isclass(thing) else type(thing))
    if not (classes or isinstance(thing, argparse.Namespace | types.SimpleNamespace)):
        return {}
    found = {name: each for holder in (*classes, thing) for name, each in getattr(holder, "__dict__", {}).items()}
    left_out = "name" if hasattr(type(thing), "trainable_weights") else None
    return {name: each for name, each in found.items() if not name.startswith("_") and name != left_out}


def _describe(value: object, depth: int) -> str:
    """Settings are described whole, and other things by their type and shape."""
    if isinstance(value, SCALARS):
        return repr(value)
    if depth and isinstance(value, dict):
        return str(sorted(f"{_describe(key, 0)}: {_describe(each, depth - 1)}" for key, each in value.items()))
    if depth and isinstance(value, list | tuple | set | frozenset):
        described = [_describe(each, depth - 1) for each in value]
        return str(described if isinstance(value, list | tuple) else sorted(described))
    if depth and isinstance(value, functools.partial):
        return _describe([value.func, value.args, value.keywords], depth)
    kind = value if inspect.isfunction(value) or inspect.isclass(value) else type(value)
    shape = getattr(value, "shape", "") if type(value).__name__ in ("ndarray", "DataFrame", "Series") else ""
    return f"{kind.__qualname__}{shape}{_describe(_attributes(value), depth) if depth else ''}"
