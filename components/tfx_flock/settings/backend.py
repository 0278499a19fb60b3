"""The settings that every backend has."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

from typing_extensions import Self

from tfx_flock import jsonable
from tfx_flock.cluster import VARIABLES
from tfx_flock.errors import ConfigError
from tfx_flock.settings.base import WEEK, Seconds, Settings, between

_Price = Annotated[float, between(0, 1e9)]
MAX_FALLBACKS = 20


@dataclass(frozen=True, kw_only=True)
class BackendSettings(Settings):
    """The base of every backend's settings."""

    ADDRESS: ClassVar[tuple[str, ...]] = ()
    """The optional settings that are needed to find a job again."""

    timeout: Seconds = WEEK
    env: dict[str, str] = field(default_factory=dict)
    hourly_price: _Price | dict[str, _Price] | None = None
    fallbacks: Sequence[object] | None = None
    """Each is a backend's settings, or a dict of changes to these. They are kept as their JSON."""
    fallback_after: Seconds | None = None

    def __post_init__(self) -> None:
        if self.fallbacks is not None:
            object.__setattr__(self, "fallbacks", _as_json(self.fallbacks, type(self).__name__) or None)
        super().__post_init__()

    def hourly_cost(self, machines: Mapping[str, int]) -> float | None:
        """Of so many machines of each type."""
        if not isinstance(prices := self.hourly_price, dict):
            return None if prices is None else prices * sum(machines.values())
        if missing := [name for name in machines if name not in prices]:
            self._refuse("hourly_price", f"The job also has {', '.join(map(repr, missing))}. Give each a price")
        return sum(prices[name] * count for name, count in machines.items())

    def with_variables(self, env: Mapping[str, str], secret_env: Mapping[str, str]) -> Self:
        """With what the step's own pod was given, if replicas can have it and would not inherit it."""
        return self

    def _as_dict(self) -> dict[str, object]:
        return {"backend": type(self).__name__.lower(), **super()._as_dict()}

    @classmethod
    def _from_dict(cls, fields: Mapping[str, object]) -> Self:
        ours = ("backend", cls.__name__.lower())
        return super()._from_dict({name: value for name, value in fields.items() if (name, value) != ours})

    def _check(self) -> None:
        super()._check()
        if self.fallback_after and not self.fallbacks:
            self._refuse("fallback_after", "It has no effect without fallbacks. Give some, or use timeout")
        for name in self.env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                self._refuse("env", f"{name!r} is not a variable name. Use letters, digits and _")
            if name in VARIABLES:
                self._refuse("env", f"Each replica gets a {name} of its own, so remove it")


def _as_json(fallbacks: object, owner: str) -> list[object]:
    """Its errors show no values, which may be credentials."""

    def spell(value: object) -> object:
        if isinstance(value, Settings):
            return json.loads(value.to_json())
        return os.fspath(value) if isinstance(value, os.PathLike) else jsonable.plain(value)

    is_list = isinstance(fallbacks, list | tuple) and all(
        isinstance(each, BackendSettings | dict) for each in fallbacks
    )
    with contextlib.suppress(TypeError):
        if is_list and len(found := json.loads(json.dumps(fallbacks, default=spell))) <= MAX_FALLBACKS:
            return list(found)
    raise ConfigError(
        f"{owner}(fallbacks=...): it must be a list of up to {MAX_FALLBACKS} backends' settings, or dicts of changes "
        "to these, such as [{'region': 'us-east1'}]."
    )
