"""Finds what a loop's code can reach from its variables, by paths that are the same in any process."""

from __future__ import annotations

import contextlib
import inspect
import types
import zlib
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import numpy as np

from tfx_flock.frameworks.jax import arrays as jax_arrays
from tfx_flock.frameworks.keras import reachable, values, variables
from tfx_flock.frameworks.loops import stateful, trees
from tfx_flock.frameworks.torch import modules, tensors

if TYPE_CHECKING:
    import torch

_MAX_DEPTH, _MAX_ITEMS = 8, 1000
"""A longer list is taken as data."""
_SCALARS = (str, int, float, np.generic, type(None))
_HELD_BY_LIBRARIES = ("optimizer", "generator", "sampler", "batch_sampler", "dataset", "collate_fn")
"""What a scheduler, a wrapper or a DataLoader leads to."""


@dataclass
class Found:
    """By their paths."""

    objects: dict[str, object] = field(default_factory=dict)
    """Those that keep state of their own."""
    mutable: dict[str, object] = field(default_factory=dict)
    """Arrays, and containers of nothing but values."""
    owners: dict[str, object] = field(default_factory=dict)
    """The user's objects and functions, and modules, whose attributes or outer variables may be given other values."""


def search(roots: Mapping[str, object], leaving_out: Collection[int]) -> Found:
    """`leaving_out` has the ids of what is saved anyway. What those lead to is still found."""
    found, seen = Found(), dict[int, object]()
    queue = deque((path, each, 0) for path, each in roots.items())
    while queue:
        path, thing, depth = queue.popleft()
        if variables.hides_its_class(thing) or isinstance(thing, (*_SCALARS, types.ModuleType)):
            continue
        if id(thing) in seen or depth > _MAX_DEPTH or (isinstance(thing, Collection) and _is_data(thing)):
            continue
        seen[id(thing)] = thing
        if id(thing) not in leaving_out:
            if is_plain(thing):
                found.mutable[path] = thing
                continue
            if stateful.is_stateful(thing):
                found.objects[path] = thing
        if _is_owner(thing):
            found.owners[path] = thing
        queue += ((f"{path}.{name}", part, depth + 1) for name, part in _parts(thing).items())
    return found


def is_array(thing: object) -> bool:
    return type(thing) is np.ndarray or tensors.is_array(thing) or jax_arrays.is_array(thing)


def is_scalar(thing: object) -> bool:
    return isinstance(thing, _SCALARS)


def is_plain(thing: object, depth: int = 0) -> bool:
    if variables.hides_its_class(thing) or depth > _MAX_DEPTH:
        return False
    if isinstance(thing, dict | list | tuple | set | deque):
        items = thing.values() if isinstance(thing, dict) else thing
        return all(is_plain(each, depth + 1) for each in items)
    return is_scalar(thing) or is_array(thing)


def mark(thing: object) -> object:
    """What to compare it by. Of anything but a value, only the identity counts."""
    if is_scalar(thing):
        return repr(thing)
    if isinstance(thing, dict | list | tuple | set | deque) and is_plain(thing):
        return list(map(mark, thing.items() if isinstance(thing, dict) else thing))
    if is_array(thing) and not jax_arrays.is_array(thing):  # Those cannot change.
        with contextlib.suppress(values.NotPlain):
            return repr(values.encode(thing, lambda data: str(zlib.crc32(data))))
    return id(thing)


def slots_of(owner: object) -> reachable.Scope:
    if not modules.is_module(owner):
        return reachable.scope_of(owner)
    # Its numbers are saved with it, but a plain tensor or a list is in no `state_dict`.
    own = {name: each for name, each in vars(owner).items() if name[0] != "_" and not is_scalar(each)}
    return reachable.Scope(own, vars(owner).__setitem__)


def _is_owner(thing: object) -> bool:
    if inspect.isfunction(thing):
        return variables.is_users_file(thing.__code__.co_filename)
    if stateful.is_stateful(thing):
        return modules.is_module(thing) and not stateful.keras_variables(thing)
    return variables.is_users(type(thing)) or type(thing).__name__ in ("SimpleNamespace", "Namespace")


def _is_data(collection: Collection[object]) -> bool:
    return isinstance(collection, list | tuple | dict | set | deque) and len(collection) > _MAX_ITEMS


def _parts(thing: object) -> Mapping[object, object] | Mapping[str, object]:
    if modules.is_module(thing):
        return {**slots_of(thing).items, **dict(cast("torch.nn.Module", thing).named_children())}
    if _is_owner(thing):
        return {name: each for name, each in slots_of(thing).items.items() if name != "class"}
    own = getattr(thing, "__dict__", {})
    return dict(trees.children(thing)) or {name: own[name] for name in _HELD_BY_LIBRARIES if name in own}
