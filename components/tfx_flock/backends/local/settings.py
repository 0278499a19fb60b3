"""Settings for this machine."""

from __future__ import annotations

from dataclasses import dataclass

from tfx_flock.errors import ConfigError
from tfx_flock.settings.backend import BackendSettings


@dataclass(frozen=True, kw_only=True)
class Local(BackendSettings):
    """Runs the job as processes on this machine, or with `in_process` as one worker in the step's own."""

    in_process: bool = False

    def _check(self) -> None:
        super()._check()
        if self.fallbacks:
            raise ConfigError("Local(fallbacks=...): this machine is never out of stock. Remove them.")
