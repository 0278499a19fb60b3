"""A loop's state as JSON. It is a tree of dicts, lists, dataclasses and JAX's own nodes, over values and objects."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tfx_flock.frameworks.keras import python_state, values
from tfx_flock.frameworks.loops import stateful
from tfx_flock.jsonable import Json

_CONTAINERS = {kind.__name__: kind for kind in (dict, OrderedDict, list, tuple)}


class Unsavable(Exception):
    """The error for a part that cannot be stored. Its message names the part, and the fix."""


@dataclass(frozen=True)
class Node:
    """One saved part of a tree."""

    kind: Literal["value", "object", "function", "container", "record"]
    content: Json = None
    """A value, an object's state, or the name of a container's or a record's class."""
    keys: list[Json] = field(default_factory=list)
    children: list[Node] = field(default_factory=list)
    is_in_place: bool = False
    """Whether it is still the object that the loop began with, which other code may then share."""


@dataclass(frozen=True)
class _Branch:
    """A part that holds others, and the way to make one like it."""

    children: Mapping[object, object]
    rebuild: Callable[[dict[object, object]], object] | None = None
    """None for a container."""


def is_branch(thing: object) -> bool:
    return _branch(thing) is not None


def children(thing: object) -> Mapping[object, object]:
    return found.children if (found := _branch(thing)) else {}


def walk(tree: object, path: str) -> Iterator[tuple[str, object]]:
    """Every part, with its path."""
    yield path, tree
    for key, child in children(tree).items():
        yield from walk(child, f"{path}[{key!r}]")


def encode(tree: object, path: str, first: Mapping[str, object], put: values.Put) -> Node:
    """`first` is what `walk` gave when the loop began. Raises Unsavable."""
    is_in_place = path in first and first[path] is tree
    try:
        if stateful.is_stateful(tree):
            if not is_in_place:
                raise Unsavable(f"{path} is another object than at restore_checkpoint. Keep its state_dict instead")
            return Node("object", values.encode(stateful.capture(tree), put))
        if branch := _branch(tree):
            keys = [values.encode(key, put) for key in branch.children]
            parts = [encode(child, f"{path}[{key!r}]", first, put) for key, child in branch.children.items()]
            return Node("record" if branch.rebuild else "container", type(tree).__name__, keys, parts, is_in_place)
        if is_in_place and (inspect.isroutine(tree) or isinstance(tree, functools.partial)):
            return Node("function")
        return Node("value", values.encode(tree, put), is_in_place=is_in_place)
    except Unsavable:
        raise
    except Exception as error:  # An object's own `state_dict` may raise anything.
        raise Unsavable(f"{path} cannot be stored without pickle. Use training.checkpoint_dir() instead") from error


def decode(node: Node, like: object, get: values.Get) -> object:
    """`like` is the part in its place at `restore_checkpoint`. It raises if that does not suit."""
    if node.kind == "function":
        return like
    if node.kind == "value":
        value = values.decode(node.content, get, like)
        return python_state.refilled(like, value) if node.is_in_place else value
    if node.kind == "object":
        if not stateful.is_stateful(like):
            raise LookupError(f"an object was saved where there is now {like!r:.100}")
        stateful.restore(like, values.decode(node.content, get))
        return like
    branch, parts = _branch(like), {}
    for text, child in zip(node.keys, node.children, strict=True):
        key = values.decode(text, get)
        parts[key] = decode(child, branch.children.get(key) if branch else None, get)
    if node.kind == "container":
        return _container(_CONTAINERS[str(node.content)], parts, like if node.is_in_place else None)
    if not (branch and branch.rebuild and type(like).__name__ == node.content):
        raise LookupError(f"a {node.content} was saved where there is now a {type(like).__name__}")
    if node.is_in_place and _is_mutable_dataclass(like):
        vars(like).update(parts)  # type: ignore[arg-type]
        return like
    return branch.rebuild(parts)


def _container(kind: type, parts: dict[object, object], present: object) -> object:
    if isinstance(present, dict):
        present.clear()
        present.update(parts)
    elif isinstance(present, list):
        present[:] = parts.values()
    else:
        return kind(parts if issubclass(kind, dict) else parts.values())
    return present


def _branch(thing: object) -> _Branch | None:
    if stateful.is_stateful(thing):
        return None
    if isinstance(thing, dict) and type(thing) in _CONTAINERS.values():
        return _Branch(thing)
    if isinstance(thing, list | tuple) and type(thing) in _CONTAINERS.values():
        return _Branch(dict(enumerate(thing)))
    if isinstance(thing, tuple) and hasattr(thing, "_fields"):
        kind: Callable[..., object] = type(thing)
        return _Branch(dict(enumerate(thing)), lambda parts: kind(*parts.values()))
    if thing is not None and not isinstance(thing, dict) and (jax := sys.modules.get("jax")):
        leaves, structure = jax.tree_util.tree_flatten(thing, is_leaf=lambda each: each is not thing)
        if len(leaves) != 1 or leaves[0] is not thing:
            return _Branch(dict(enumerate(leaves)), lambda parts: structure.unflatten(parts.values()))
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        fields: dict[object, object] = {each.name: getattr(thing, each.name) for each in dataclasses.fields(thing)}
        return _Branch(fields, lambda parts: dataclasses.replace(thing, **{str(k): v for k, v in parts.items()}))
    return None


def _is_mutable_dataclass(thing: object) -> bool:
    names = [each.name for each in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else None
    return hasattr(thing, "__dict__") and list(children(thing)) == names
