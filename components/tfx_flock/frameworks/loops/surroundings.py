"""The state in a loop's scope that the loop has not given, such as its scheduler. It is saved too, or else named."""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
import weakref
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, cast

import numpy as np

from tfx_flock.frameworks.jax import arrays as jax_arrays
from tfx_flock.frameworks.keras import reachable, values, variables
from tfx_flock.frameworks.loops import stateful, trees
from tfx_flock.frameworks.torch import modules, tensors
from tfx_flock.recovery import call_site

if TYPE_CHECKING:
    import torch

_MAX_DEPTH, _MAX_ITEMS = 8, 1000
"""A longer list is taken as data."""
_FIX = "Make it before restore_checkpoint, and put it into the state that you give to both calls"


class Surroundings:
    """What was in scope at one call of `restore_checkpoint`, beside `given`. Close it when no more saves can come."""

    def __init__(self, given: object) -> None:
        own = {id(each): each for _, each in trees.walk(given, "")}
        found = {path: each for path, each in _in_scope().items() if id(each) not in own}
        self.objects = {path: each for path, each in found.items() if stateful.is_stateful(each)}
        self._known = [*filter(stateful.is_stateful, own.values()), *self.objects.values()]
        self._sizes = [len(stateful.keras_variables(each)) for each in self._known]
        held = _ids_of_arrays(self._known)
        self.arrays = {path: each for path, each in found.items() if _is_array(each) and id(each) not in held}
        self._marks = {path: _mark(each) for path, each in self.arrays.items()}
        self._stepped: weakref.WeakSet[object] = weakref.WeakSet()
        self.undo = contextlib.ExitStack()
        if "torch" in sys.modules:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            self.undo.enter_context(register_optimizer_step_pre_hook(lambda each, *_: self._stepped.add(each)))

    def changed(self) -> dict[str, object]:
        """The objects, and the arrays that have been changed in place."""
        return self.objects | {path: each for path, each in self.arrays.items() if _mark(each) != self._marks[path]}

    def obstacle(self, given: object) -> str | None:
        """State that a restart would lose."""
        own = [each for _, each in trees.walk(given, "")]
        known = {id(each) for each in (*own, *self._known)} | _ids_of_arrays(self._known)
        for path, each in _in_scope().items():
            if id(each) in known or stateful.is_generator(each):
                continue
            if path in self.arrays and each is not self.arrays[path]:
                return f"{path} has changed. Put it into the state that you save, or use another name in the loop"
            only_wraps = modules.is_module(each) and _ids_of_arrays([each]) <= known
            if stateful.is_stateful(each) and not only_wraps:
                return f"{path} did not exist at restore_checkpoint. {_FIX}"
        for each in self._stepped:
            if id(each) not in known:
                return f"an optimizer that is not in scope ({type(each).__name__}) has taken a step. {_FIX}"
        for each, size in zip(self._known, self._sizes, strict=True):
            if len(stateful.keras_variables(each)) != size:
                return f"its {type(each).__name__} has made variables since restore_checkpoint. Build it before that"
        return None


def _in_scope() -> dict[str, object]:
    """The arrays and stateful objects, by paths that are the same in any process that has run the same code."""
    frames = call_site.user_frames()[::-1]
    scopes = {f"{frame.f_code.co_name}.": frame.f_locals for frame in frames}
    scopes[""] = frames[-1].f_globals if frames else {}
    roots = ((prefix + name, each, 0) for prefix, scope in scopes.items() for name, each in sorted(scope.items()))
    queue, seen, found = deque(root for root in roots if "__" not in root[0]), dict[int, object](), dict[str, object]()
    while queue:
        path, thing, depth = queue.popleft()
        if variables.hides_its_class(thing) or isinstance(thing, str | int | float | types.ModuleType | None):
            continue
        if _is_array(thing):  # Under each of its names, as any of them may be given another.
            found[path] = thing
        elif id(thing) not in seen and depth <= _MAX_DEPTH:
            seen[id(thing)] = thing
            if stateful.is_stateful(thing):
                found[path] = thing
            queue += ((f"{path}.{name}", part, depth + 1) for name, part in _parts(thing))
    return found


def _parts(thing: object) -> Iterator[tuple[object, object]]:
    parts: Mapping[object, object] | Mapping[str, object] = {}
    if isinstance(thing, list | tuple | dict) and len(thing) > _MAX_ITEMS:
        return
    if trees.is_branch(thing):
        parts = trees.children(thing)
    elif inspect.isfunction(thing):
        parts = reachable.scope_of(thing).items if variables.is_users_file(thing.__code__.co_filename) else {}
    elif modules.is_module(thing):  # A plain tensor among its attributes is in no `state_dict`.
        inside = cast("torch.nn.Module", thing).named_modules()
        own = {f"{path}.{name}".lstrip("."): each for path, part in inside for name, each in vars(part).items()}
        parts = {name: each for name, each in own.items() if "._" not in f".{name}"}
    elif variables.is_users(type(thing)) or isinstance(thing, types.SimpleNamespace):
        parts = getattr(thing, "__dict__", {})
    else:  # What a scheduler, a wrapper or a DataLoader holds.
        own = getattr(thing, "__dict__", {})
        parts = {name: own[name] for name in ("optimizer", "generator", "sampler") if name in own}
    yield from list(parts.items())


def _is_array(thing: object) -> bool:
    return type(thing) is np.ndarray or tensors.is_array(thing) or jax_arrays.is_array(thing)


def _mark(array: object) -> object:
    if not jax_arrays.is_array(array):  # Those cannot change.
        with contextlib.suppress(values.NotPlain):
            return values.encode(array, lambda data: str(zlib.crc32(data)))
    return None


def _ids_of_arrays(things: list[object]) -> set[int]:
    return {id(array) for thing in things for array in stateful.arrays_of(thing)}
