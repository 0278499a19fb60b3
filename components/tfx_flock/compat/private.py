"""The accessor through which all other code reaches a library's private name."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfx_flock.compat import patching

_resolve = functools.cache(pkgutil.resolve_name)


@dataclass
class Private:
    """An attribute that a library does not promise to keep. Its owner is imported only when it is used."""

    owner: str
    """`MODULE`, or `MODULE:CLASS` for an attribute of that class or of its instances."""
    name: str

    def __str__(self) -> str:
        return f"{self.owner.replace(':', '.')}.{self.name}"

    def exists(self) -> bool:
        """An attribute of instances exists if a method of their class mentions it."""
        try:
            owner = _resolve(self.owner)
        except (ImportError, AttributeError):
            return False
        members = (member for kind in getattr(owner, "__mro__", ()) for member in vars(kind).values())
        methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
        return hasattr(owner, self.name) or any(self.name in method.__code__.co_names for method in methods)

    def get(self) -> Any:
        return getattr(_resolve(self.owner), self.name)

    def of(self, instance: object, *default: object) -> Any:
        return getattr(instance, self.name, *default)

    def set_on(self, instance: object, value: object) -> None:
        setattr(instance, self.name, value)

    def patched(self, value: object) -> patching.Patch:
        return patching.patched(_resolve(self.owner), self.name, value)

    def wrapping(self, replacement: Callable[..., Any]) -> patching.Patch:
        return patching.wrapping(_resolve(self.owner), self.name, replacement)
