"""The two ways in which upstream code is changed: for good, or for a `with` block."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


def wrapped(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls `replacement(original, ...)`, and looks like `original`."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    vars(wrapper)["autograph_info__"] = None  # AutoGraph then calls it as it is.
    return wrapper


def wrap(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    setattr(owner, name, wrapped(getattr(owner, name), replacement))


@contextlib.contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    own = vars(owner)
    was_own, previous = name in own, own.get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, previous)
        else:
            delattr(owner, name)


def wrapping(owner: object, name: str, replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    return patched(owner, name, wrapped(getattr(owner, name), replacement))
