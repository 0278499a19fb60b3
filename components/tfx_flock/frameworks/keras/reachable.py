"""Finds the Python values that some of the user's code can reach: attributes, closures, globals and their contents."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import json
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfx_flock.compat.names import Datasets
from tfx_flock.frameworks.keras import callbacks, values, variables
from tfx_flock.frameworks.torch import modules, tensors

MAX_SCOPES = 20_000
_MAX_ITEMS = 2_000
"""A longer list of objects is taken as data, and only its length is followed."""
_REPORTERS = {
    *("abc", "thread", "absl", "asyncio", "codecs", "concurrent", "csv", "io", "logging", "multiprocessing"),
    *("os", "queue", "re", "socket", "sqlite3", "subprocess", "tempfile", "threading", "typing", "weakref"),
    *("aim", "boto3", "botocore", "clearml", "comet_ml", "dvclive", "google", "hypertune", "matplotlib", "mlflow"),
    *("neptune", "psutil", "requests", "rich", "tensorboard", "tensorboardX", "tqdm", "wandb"),
}
"""Their objects lead out of the process, to files, threads and dashboards. A new process makes its own."""
_FRAMEWORKS = {"keras", "keras_tuner", "tensorflow", "tensorflow_transform", "tf_keras", "tfx", "tfx_bsl", "tfx_flock"}
_FRAMEWORKS |= {"jax", "jaxlib"}
_KERAS_KEEPS = ("name", "built", "history", "input_spec", "inputs", "outputs")
_KERAS_ENDINGS = ("_function", "_names", "stop_training", "stop_evaluating", "stop_predicting")


class Kind(enum.Enum):
    """What a value is, as far as saving it goes."""

    PLAIN = enum.auto()
    STATEFUL = enum.auto()
    """It gives and takes its state: a random generator, or an object with `get_state` and `set_state`."""
    STATELESS = enum.auto()
    OBJECT = enum.auto()
    """Anything else. It cannot be made again, but what it holds may be set."""


@dataclass(frozen=True)
class Scope:
    """Named values in one place, such as an object's attributes or a function's outer variables."""

    items: Mapping[str, object]
    put: Callable[[str, object], None] | None = None
    """None if they cannot be set."""
    place: Callable[[str], object] = lambda _: None
    """For a key, something that is equal for all code that shares that variable."""
    is_followed: bool = True
    """False for a library's wrapper, which only leads to the user's code."""


@dataclass(frozen=True)
class Slot:
    """One value in a scope."""

    scope: Scope
    value: object
    kind: Kind


class Reach:
    """All that is reached from some scopes, by paths that are the same in any process that has run the same code."""

    def __init__(self, roots: Mapping[str, Scope], leaving_out: Iterable[object] = ()) -> None:
        self.scopes: dict[str, Scope] = {}
        self.slots: dict[tuple[str, str], Slot] = {}
        seen, queue = {id(each): each for each in leaving_out}, deque(roots.items())
        while queue and len(self.scopes) < MAX_SCOPES:
            path, scope = queue.popleft()
            self.scopes[path] = scope
            for key, value in scope.items.items():
                kind = kind_of(value)
                if scope.is_followed:
                    self.slots[path, key] = Slot(scope, value, kind)
                if kind is Kind.OBJECT and id(value) not in seen:
                    seen[id(value)] = value
                    queue.append((f"{path}.{key}", scope_of(value)))
        self.is_whole = not queue

    def holders(self) -> dict[str, object]:
        """The variables, and the objects of Keras or TensorFlow that may hold some."""
        return {
            f"{path}.{key}": slot.value
            for (path, key), slot in self.slots.items()
            if slot.kind is Kind.OBJECT and variables.is_or_holds_variables(slot.value)
        }


def of_parts(parts: Mapping[str, object], leaving_out: Iterable[object] = ()) -> Reach:
    return Reach({name: scope_of(each) for name, each in parts.items()}, [*parts.values(), *leaving_out])


def kind_of(value: object) -> Kind:
    if variables.hides_its_class(value):
        return Kind.STATELESS
    with contextlib.suppress(values.NotPlain):
        values.encode(value, lambda _: "")
        return Kind.PLAIN
    if variables.is_or_holds_variables(value) or isinstance(value, tf.data.Dataset | tf.data.Iterator):
        return Kind.OBJECT
    if isinstance(value, types.ModuleType):
        return Kind.STATELESS
    if isinstance(value, type):
        return Kind.OBJECT if variables.is_users(value) else Kind.STATELESS
    if isinstance(value, random.Random | np.random.Generator) or offers_state(value):
        return Kind.STATELESS if isinstance(value, random.SystemRandom) else Kind.STATEFUL
    if isinstance(value, list | tuple | deque | dict):
        items = value.values() if isinstance(value, dict) else value
        is_stateless = len(items) and all(map(_only_reports, items))
        return Kind.STATELESS if is_stateless else Kind.OBJECT
    is_wrapper = _wraps_python_op(value) or isinstance(value, tf.types.experimental.Callable)
    is_frameworks = _library_of(value) in _FRAMEWORKS and not (is_wrapper or isinstance(value, callbacks.ANY))
    is_tuner = not variables.is_users(type(value)) and any(map(_is_from_keras_tuner, type(value).__mro__))
    return Kind.STATELESS if is_frameworks or is_tuner or _only_reports(value) else Kind.OBJECT


def offers_state(value: object) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("get_state", "set_state"))


def scope_of(value: object) -> Scope:
    if isinstance(value, types.FunctionType):
        return _of_function(value)
    if isinstance(value, types.MethodType):
        return Scope({"self": value.__self__, "function": value.__func__})
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        return Scope({"self": value.__self__})
    if isinstance(value, functools.partial):
        return Scope({"function": value.func, **_numbered(value.args), **value.keywords})
    if isinstance(value, staticmethod | classmethod | property):
        return Scope({"function": value.fget if isinstance(value, property) else value.__func__})
    if isinstance(value, types.GeneratorType):
        return _of_generator(value)
    if isinstance(value, type):
        return _of_class(value)
    if isinstance(value, tf.types.experimental.Callable):
        return Scope({"function": getattr(value, "python_function", None)})
    if isinstance(value, (*variables.VARIABLES, tf.data.Dataset, tf.data.Iterator)):
        return Scope({})
    if isinstance(value, list | tuple | deque | set | frozenset | dict):
        return _of_container(value)
    return _of_object(value)


def _of_object(value: object) -> Scope:
    is_users = variables.is_users(type(value))
    if isinstance(value, callbacks.ANY):
        items = callbacks.attributes(value)
    elif variables.is_holder(value):
        items = _not_kept_by_keras(value) | modules.parts_unknown_to_keras(value)
    elif hasattr(value, "__dict__") or is_users:
        slots = (name for kind in type(value).__mro__ for name, each in vars(kind).items() if _is_slot(each))
        items = {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})
    else:
        items = _as_copied(value)
    if _wraps_python_op(value):
        return Scope({name: each for name, each in items.items() if callable(each)}, is_followed=False)
    if is_users:
        items = {**items, "class": type(value)}
    # Another library's object may have state that its attributes do not show.
    is_of_torch = _library_of(value) == "torch" and hasattr(value, "load_state_dict")
    can_be_set = is_users or is_of_torch or _library_of(value) in ("types", "argparse", *_FRAMEWORKS)
    return Scope(items, functools.partial(_set_attribute, value) if can_be_set else None, lambda key: (id(value), key))


def _not_kept_by_keras(holder: object) -> dict[str, object]:
    """A private attribute is the user's if a method of their class mentions it."""
    classes = filter(variables.is_users, type(holder).__mro__)
    methods = (inspect.unwrap(each) for kind in classes for each in vars(kind).values() if inspect.isfunction(each))
    mentioned = {name for method in methods for name in _names_in(method.__code__)}
    return {
        name: each
        for name, each in getattr(holder, "__dict__", {}).items()
        if (name[0] != "_" or name in mentioned) and name not in _KERAS_KEEPS and not name.endswith(_KERAS_ENDINGS)
    }


def _as_copied(value: object) -> dict[str, object]:
    """What `copy` would be told of an object that is written in C, such as an array of text or `itertools.count`."""
    if isinstance(value, np.ndarray):
        return {"items": hash(str(value.tolist() if value.size <= _MAX_ITEMS else value.shape))}
    with contextlib.suppress(Exception):
        return _numbered(value.__reduce__()[1:3])
    return {}


def _of_function(function: types.FunctionType) -> Scope:
    code, outer = function.__code__, function.__globals__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    items: dict[str, object] = {}
    for name, cell in cells.items():
        with contextlib.suppress(ValueError):  # It has no value yet.
            items[name] = cell.cell_contents
    if not variables.is_users_file(code.co_filename):
        return Scope({name: each for name, each in items.items() if callable(each)}, is_followed=False)
    used = _globals_of(code, outer)
    defaults = {f"default {number}": each for number, each in enumerate(function.__defaults__ or ())}
    items |= {**defaults, **(function.__kwdefaults__ or {}), **{key: held[name] for key, (held, name) in used.items()}}
    items |= {f"attribute {name}": each for name, each in vars(function).items()}

    def put(key: str, value: object) -> None:
        module, _, name = key.rpartition(".")
        if key in cells:
            cells[key].cell_contents = value
        elif key.startswith("attribute "):
            setattr(function, key.partition(" ")[2], value)
        else:
            (vars(outer[module]) if module else outer)[name] = value

    return Scope(items, put, functools.partial(_place, used))


def _of_generator(generator: types.GeneratorType[object, object, object]) -> Scope:
    if (frame := generator.gi_frame) is None:
        return Scope({"line": None})
    used = _globals_of(frame.f_code, frame.f_globals) if variables.is_users_file(frame.f_code.co_filename) else {}
    items = {**frame.f_locals, "line": frame.f_lineno, **{key: held[name] for key, (held, name) in used.items()}}
    return Scope(items, None, lambda key: _place(used, key) if key in (*used, *frame.f_code.co_freevars) else None)


def _globals_of(code: types.CodeType, outer: dict[str, object]) -> dict[str, tuple[dict[str, object], str]]:
    """Each global that it names, also in another module of the user's, with the dict that holds it."""
    names, found = sorted(set(_names_in(code))), {}
    for name in (name for name in names if name in outer):
        found[name] = outer, name
        module = outer[name]
        if isinstance(module, types.ModuleType) and variables.is_users_file(vars(module).get("__file__")):
            found |= {f"{name}.{each}": (vars(module), each) for each in names if each in vars(module)}
    return {key: place for key, place in found.items() if not place[1].startswith("__")}


def _place(used: Mapping[str, tuple[object, str]], key: str) -> object:
    """A generator's frame does not show its cells, so those are told apart by name alone."""
    return (id(used[key][0]), used[key][1]) if key in used else ("cell", key)


def _of_class(kind: type) -> Scope:
    items = {
        name: each
        for name, each in vars(kind).items()
        if name != "__init__" and (inspect.isfunction(each) or not name.startswith("__"))
    }
    items |= {f"base {number}": base for number, base in enumerate(kind.__bases__)}
    return Scope(items, functools.partial(setattr, kind), lambda key: (id(kind), key))


def _of_container(container: Iterable[object]) -> Scope:
    entries = list(container.items() if isinstance(container, dict) else enumerate(container))
    if len(entries) > _MAX_ITEMS:
        return Scope({"length": len(entries)})
    items = {_key_text(key, number): each for number, (key, each) in enumerate(entries)}

    def put(text: str, value: object) -> None:
        key = values.decode(json.loads(text), str.encode)
        if isinstance(container, list | deque) and key == len(container):
            container.append(value)
        else:
            container[key] = value  # type: ignore[index]

    return Scope(items, put if isinstance(container, list | deque | dict) else None, lambda key: (id(container), key))


def _key_text(key: object, number: int) -> str:
    if tensors.is_array(key):  # An optimizer keeps its state under its weights, which change.
        return f"item {number}"
    try:
        return json.dumps(values.encode(key, lambda _: ""))
    except values.NotPlain:
        return f"item {number}"


def _numbered(items: Iterable[object]) -> dict[str, object]:
    return {str(number): each for number, each in enumerate(items)}


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in (each for each in code.co_consts if isinstance(each, types.CodeType)):
        yield from _names_in(inner)


def _set_attribute(owner: object, name: str, value: object) -> None:
    """Past any `__setattr__`, which may refuse it or wrap it."""
    if _is_slot(getattr(type(owner), name, None)):
        object.__setattr__(owner, name, value)
    else:
        vars(owner)[name] = value


def _is_slot(member: object) -> bool:
    return isinstance(member, types.MemberDescriptorType)


def _library_of(value: object) -> str:
    return str(type(value).__module__).partition(".")[0].lstrip("_")


def _wraps_python_op(value: object) -> bool:
    return isinstance(value, Datasets.eager_function.get() | Datasets.generator_state.get())


def _only_reports(value: object) -> bool:
    return _library_of(value) in _REPORTERS


def _is_from_keras_tuner(kind: type) -> bool:
    return kind.__module__.startswith("keras_tuner.") and not issubclass(kind, callbacks.ANY)
