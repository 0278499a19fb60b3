"""Settings for the work itself, whatever backend runs it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from tfx_flock.settings.base import MAX_REPLICAS, Settings


@dataclass(frozen=True, kw_only=True)
class Search(Settings):
    """How a Tuner searches. Times are in seconds. See docs/reference.md for each field."""

    directory: str | None = None
    data_version: str | None = None
    timeout: float | None = None
    trial_timeout: float | None = None
    max_failed_trials: int | None = None
    target_score: float | None = None
    sampler: Literal["tpe", "qmc", "cmaes", "nsga2"] | None = None
    pruner: Literal["asha", "median"] | None = None
    warm_start_trials: int = 5
    workers_per_trial: int = 1
    lease_timeout: float = 60.0
    startup_timeout: float = 1800.0
    max_crashes_per_trial: int = 3
    checkpoint_interval: float = 30.0

    def _check(self) -> None:
        self._not_blank("directory", "data_version")
        self._seconds("timeout", "trial_timeout", "startup_timeout")
        self._between("lease_timeout", 1, 1e8)
        self._between("checkpoint_interval", 0, 1e9)
        self._between("max_failed_trials", 0, 1e6)
        self._between("warm_start_trials", 1, 1e4)
        self._between("workers_per_trial", 1, MAX_REPLICAS)
        self._between("max_crashes_per_trial", 1, 100)
        if self.target_score is not None and not math.isfinite(self.target_score):
            self._refuse("target_score", "It must be a finite number")


@dataclass(frozen=True, kw_only=True)
class Replicas(Settings):
    """The processes that a Trainer runs. `workers` counts the chief. See docs/reference.md."""

    workers: int = 1
    parameter_servers: int = 0
    evaluator: bool = False
    max_restarts: int = 3
    startup_timeout: float = 1800.0
    checkpoint_every: int = 1

    def _check(self) -> None:
        self._between("workers", 1, MAX_REPLICAS)
        self._between("parameter_servers", 0, MAX_REPLICAS)
        self._between("max_restarts", 0, 100)
        self._between("checkpoint_every", 0, 1e6)
        self._seconds("startup_timeout")
        if self.parameter_servers and self.workers < 2:
            self._refuse("workers", "With parameter servers the chief only coordinates, so use 2 or more")
        if self.evaluator and not self.checkpoint_every:
            self._refuse("checkpoint_every", "The evaluator needs checkpoints, so use 1 or more")
