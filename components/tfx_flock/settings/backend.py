"""Settings that every backend has, and the local one."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from tfx_flock.cluster import VARIABLES
from tfx_flock.settings.base import WEEK, Settings


@dataclass(frozen=True, kw_only=True)
class BackendSettings(Settings):
    timeout: float = WEEK
    env: dict[str, str] = field(default_factory=dict)

    @property
    def is_in_process(self) -> bool:
        return False

    def _as_dict(self) -> dict[str, Any]:
        return {"backend": type(self).__name__.lower(), **super()._as_dict()}

    @classmethod
    def _from_dict(cls, fields: Any) -> Any:
        ours = ("backend", cls.__name__.lower())
        return super()._from_dict({name: value for name, value in fields.items() if (name, value) != ours})

    def _check(self) -> None:
        self._seconds("timeout")
        for name in self.env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                self._refuse("env", f"{name!r} is not a variable name. Use letters, digits and _")
            if name in VARIABLES:
                self._refuse("env", f"Each replica gets a {name} of its own, so remove it")


@dataclass(frozen=True, kw_only=True)
class Local(BackendSettings):
    """Runs the job as processes on this machine, or with `in_process` as one worker in the step's own."""

    in_process: bool = False

    @property
    def is_in_process(self) -> bool:
        return self.in_process
