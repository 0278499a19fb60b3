"""All that an executor tells its replicas. It holds the job's token, so it is never logged."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from tfx_flock.jsonable import Json, JsonObject
from tfx_flock.settings.work import Replicas, Search

Kind = Literal["tuner", "trainer"]


@dataclass(frozen=True)
class KerasSettings:
    """The process-wide settings of one Keras."""

    policy: str
    floatx: str
    epsilon: float
    image_data_format: str


@dataclass(frozen=True)
class FlagValue:
    """The value of one absl flag."""

    value: Json = None
    text: str | None = None
    """As on a command line, where the value is not JSON."""


@dataclass(frozen=True)
class InheritedSettings:
    """Process-wide settings that user code would inherit from the runner under stock TFX."""

    log_levels: dict[str, int]
    root_log_level: int
    absl_verbosity: int
    keras: dict[str, KerasSettings]
    flags: dict[str, FlagValue] | None
    """None if they were never parsed."""


@dataclass(frozen=True, kw_only=True)
class _Plan:
    """What the plans of both components have."""

    frozen_after: float
    """How long a stopped process may stay so before it is killed."""
    inherited: Annotated[InheritedSettings | None, Field(alias="ambience")] = None
    staged_inputs: list[str] = field(default_factory=list)
    """The URIs that TensorFlow cannot read, and that user code therefore gets as copies on its machine."""
    staged_outputs: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class SearchPlan(_Plan):
    """The settings of a Tuner's job."""

    search: str
    parallel_trials: int
    per_replica: int
    data: dict[str, str]
    """What scores depend on besides the code."""
    warm_points: list[JsonObject]
    pruned_points: list[JsonObject] = field(default_factory=list)
    """Of the same earlier search, best first."""
    draws: str = "first"
    """Seeds what `tuner_fn` draws with no seed, in every job of this search."""
    spans: list[int] = field(default_factory=list)

    @property
    def settings(self) -> Search:
        return Search.from_json(self.search)


@dataclass(frozen=True, kw_only=True)
class TrainingPlan(_Plan):
    """The settings of a Trainer's job."""

    replicas: str
    borrows_evaluator: bool
    needs_eval_fn: bool
    found_in_model: list[str] = field(default_factory=list)
    """Files that were in the model's folder beforehand, and so are not ours to delete."""
    lineage: str = "first"
    """Shared with the earlier tries of this step whose checkpoints it may use. It also seeds what has no seed."""
    inputs_digest: str = ""
    """Of the settings, and of where the inputs are."""
    content_digest: str | None = None
    """Of what the inputs hold. An earlier release stored none."""
    keeps_curves: bool = False
    """Whether the step has listeners, which want every point."""

    @property
    def settings(self) -> Replicas:
        return Replicas.from_json(self.replicas)


Plan = SearchPlan | TrainingPlan


@dataclass(frozen=True)
class Invocation:
    """One step's artifacts, properties and plan."""

    kind: Kind
    title: str
    inputs: str
    outputs: str
    properties: JsonObject
    """The stock execution properties."""
    plan: Plan
    is_remote: bool
    token: str = field(repr=False)
    orphan_timeout: float | None = None
    """How long the job may go on with no sign of life from an executor."""


def new_token() -> str:
    return secrets.token_hex(32)
