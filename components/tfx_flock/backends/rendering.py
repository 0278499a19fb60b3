"""What the backends' requests have in common."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, TypeVar

_T = TypeVar("_T")


def literal(text: str) -> str:
    """Keeps `text` as it is in a container's command or environment, where `$(NAME)` would expand."""
    return re.sub(r"\$(?=[($])", "$$", text)


def env_list(variables: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": literal(value)} for name, value in variables.items()]


def without_empty(fields: Mapping[str, _T]) -> dict[str, _T]:
    return {name: value for name, value in fields.items() if value not in (None, {}, [])}


def overlay(base: Any, changes: Any) -> Any:
    """A new value with `changes` over `base`. Lists of named entries merge by name, and others are replaced."""
    if isinstance(base, dict) and isinstance(changes, dict):
        return {**base, **{key: overlay(base.get(key), value) for key, value in changes.items()}}
    if _is_named(base) and _is_named(changes):
        return list(overlay(*({entry["name"]: entry for entry in side} for side in (base, changes))).values())
    return changes


def _is_named(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(entry, dict) and "name" in entry for entry in value)
