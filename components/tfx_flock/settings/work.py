"""Settings for the work itself, whatever backend runs it."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated

import pydantic

from tfx_flock.settings.algorithms import PRUNERS, SAMPLERS
from tfx_flock.settings.base import MAX_REPLICAS, Seconds, Settings, Text, between, rule

_MAX_PROCESSES = 64


def _one_of(names: Collection[str]) -> pydantic.AfterValidator:
    def holds(name: str) -> bool:
        return name in names or bool(re.fullmatch(r"(?!__main__:)\w+(\.\w+)*:\w+(\.\w+)*", name))

    return rule(holds, f"It must be one of {', '.join(map(repr, names))}, or an importable 'module:function'")


def _is_process_count(count: int | str) -> bool:
    return count == "gpu" if isinstance(count, str) else 1 <= count <= _MAX_PROCESSES


def _are_points(points: list[dict[str, object]]) -> bool:
    return 0 < len(points) <= 1000 and all(points)


@dataclass(frozen=True, kw_only=True)
class Search(Settings):
    """How a Tuner searches. Times are in seconds. See docs/reference.md for each field."""

    directory: Text | None = None
    data_version: Text | None = None
    timeout: Seconds | None = None
    trial_timeout: Seconds | None = None
    max_failed_trials: Annotated[int, between(0, 1e6)] | None = None
    target_score: Annotated[float, rule(math.isfinite, "It must be a finite number")] | None = None
    sampler: Annotated[str, _one_of(SAMPLERS)] | None = None
    pruner: Annotated[str, _one_of(PRUNERS)] | None = None
    warm_start_trials: Annotated[int, between(1, 1e4)] = 5
    workers_per_trial: Annotated[int, between(1, MAX_REPLICAS)] = 1
    lease_timeout: Annotated[float, between(1, 1e8)] = 60.0
    startup_timeout: Seconds = 1800.0
    max_crashes_per_trial: Annotated[int, between(1, 100)] = 3
    checkpoint_interval: Annotated[float, between(0, 1e9)] = 30.0
    stall_timeout: Seconds = 1800.0
    first_rung: Annotated[float, between(0.001, 1e9)] | None = None
    reduction_factor: Annotated[int, between(2, 100)] = 3
    patience: Annotated[float, between(1, 1e6)] | None = None
    confirm: Annotated[int, between(2, 100)] | None = None
    keep_best: Annotated[int, between(1, 100)] | None = None
    first_points: (
        Annotated[list[dict[str, object]], rule(_are_points, "It must be 1 to 1,000 non-empty dicts")] | None
    ) = None
    max_cost: Annotated[float, between(1e-6, 1e12)] | None = None
    budget: Annotated[float, between(1, 1e6)] | None = None

    def _check(self) -> None:
        if self.first_rung and not self.pruner:
            self._refuse("first_rung", "It has no effect without a pruner. Give pruner='auto'")
        if self.reduction_factor != Search.reduction_factor and self.pruner != "asha":
            self._refuse("reduction_factor", "It has an effect only with pruner='asha'")


@dataclass(frozen=True, kw_only=True)
class Replicas(Settings):
    """The processes that a Trainer runs. `workers` counts the chief. See docs/reference.md."""

    workers: Annotated[int, between(1, MAX_REPLICAS)] = 1
    parameter_servers: Annotated[int, between(0, MAX_REPLICAS)] = 0
    evaluator: bool = False
    max_restarts: Annotated[int, between(0, 100)] = 3
    startup_timeout: Seconds = 1800.0
    checkpoint_every: Annotated[int, between(0, 1e6)] = 1
    checkpoint_interval: Annotated[float, between(0, 1e9)] = 30.0
    stall_timeout: Seconds = 1800.0
    processes_per_worker: (
        Annotated[int | str, rule(_is_process_count, f"It must be 'gpu', or from 1 to {_MAX_PROCESSES}")] | None
    ) = None

    def _check(self) -> None:
        if self.parameter_servers and self.processes_per_worker:
            self._refuse("processes_per_worker", "Parameter servers are TensorFlow's, which needs one. Drop either")
        if self.parameter_servers and self.workers < 2:
            self._refuse("workers", "With parameter servers the chief only coordinates, so use 2 or more")
        if self.evaluator and not self.checkpoint_every:
            self._refuse("checkpoint_every", "The evaluator needs checkpoints, so use 1 or more")
        if not self.checkpoint_every and self.checkpoint_interval != Replicas.checkpoint_interval:
            self._refuse("checkpoint_interval", "It has no effect, as checkpoint_every=0 turns checkpoints off")
