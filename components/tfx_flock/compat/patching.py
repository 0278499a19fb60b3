"""Replaces an attribute of upstream code for the length of a `with` block."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import wrapt

Patch = contextlib.AbstractContextManager[None]
"""A change that is made on entering, and undone on leaving."""


@contextlib.contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """If other code has replaced `value` in the meantime, as an experiment tracker may, its change stays."""
    was_own, previous = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    ours = vars(owner).get(name)
    try:
        yield
    finally:
        if vars(owner).get(name) is ours:
            if was_own:
                setattr(owner, name, previous)
            else:
                delattr(owner, name)


@contextlib.contextmanager
def wrapping(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Makes a function, or a property, call `replacement(original, ...)`. A copy that outlives the block does not."""
    found, is_active = getattr(owner, name), True
    original: Any = found.fget if isinstance(found, property) else found

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    vars(wrapper)["autograph_info__"] = None  # AutoGraph then calls it as it is.
    try:
        with patched(owner, name, property(wrapper, found.fset) if isinstance(found, property) else wrapper):
            yield
    finally:
        is_active = False


@contextlib.contextmanager
def together(*patches: Patch) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


@contextlib.contextmanager
def on_import(name: str, make: Callable[[ModuleType], Patch]) -> Iterator[None]:
    """Patches a library if it has been imported, or else as soon as other code imports it."""
    undo, is_active = contextlib.ExitStack(), True
    wrapt.register_post_import_hook(lambda module: is_active and undo.enter_context(make(module)), name)
    try:
        with undo:
            yield
    finally:
        is_active = False
