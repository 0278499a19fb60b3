"""Each change to a search. The journal is a list of these, and docs/reliability.md has their JSON."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal, get_args

from tfx_flock import jsonable
from tfx_flock.errors import JournalError
from tfx_flock.jsonable import JsonObject
from tfx_flock.search.space import Space, Values
from tfx_flock.storage.signals import Limit

Direction = Literal["min", "max"]


class TrialStatus(str, enum.Enum):
    """Where a trial stands."""

    WAITING = "waiting"
    RUNNING = "running"
    COMPLETED = "completed"
    PRUNED = "pruned"
    DIVERGED = "diverged"
    FAILED = "failed"
    STOPPED = "stopped"
    """By `tfx-flock stop --trial`."""
    UNFINISHED = "unfinished"
    """The search has ended while it ran, and it is published, as it was already ahead of all completed trials."""


class Outcome(str, enum.Enum):
    """How an attempt ended. A worker reports the first four, and the coordinator imposes the rest."""

    COMPLETED = "completed"
    PRUNED = "pruned"
    ERROR = "error"
    REJECTED = "rejected"
    """An error that another attempt would repeat."""
    CRASHED = "crashed"
    LOST = "lost"
    TIMED_OUT = "timed_out"
    INTERRUPTED = "interrupted"
    STOPPED = "stopped"

    @property
    def is_scored(self) -> bool:
        return self in (Outcome.COMPLETED, Outcome.PRUNED)

    @property
    def has_raised(self) -> bool:
        return self in (Outcome.ERROR, Outcome.REJECTED)

    @property
    def is_imposed(self) -> bool:
        return not (self.is_scored or self.has_raised)


class EndReason(str, enum.Enum):
    """Why a search has ended."""

    COMPLETED = "completed"
    TIMEOUT = "timeout"
    TARGET_SCORE = "target_score"
    MAX_FAILED_TRIALS = "max_failed_trials"
    CONSECUTIVE_FAILURES = "consecutive_failures"
    NO_WORKERS = "no_workers"
    CHANGED_SPACE = "changed_space"
    PATIENCE = "patience"
    MAX_COST = "max_cost"
    STOPPED = "stopped"
    BUDGET = "budget"


@dataclass(frozen=True, slots=True)
class Objective:
    """What a search optimises, and in which direction."""

    name: str
    direction: Direction
    parts: dict[str, Direction]
    """The metrics that it is made of."""

    def is_better(self, score: float, than: float) -> bool:
        return score > than if self.direction == "max" else score < than

    def cost(self, score: float) -> float:
        """Lower is better, and a score that is not finite is the worst."""
        if not math.isfinite(score):
            return math.inf
        return -score if self.direction == "max" else score


@dataclass(frozen=True, slots=True)
class Signature:
    """What must be the same for a search to be resumed."""

    oracle: str
    objective: Objective
    space: Space
    data: dict[str, str]


@dataclass(frozen=True, slots=True)
class Report:
    """The metrics that a trial has given keras-tuner for one step."""

    step: int
    metrics: dict[str, float]


@dataclass(frozen=True, slots=True)
class Standing:
    """How a finalist did when it was run again."""

    trial: str
    scores: list[float]
    failures: int = 0
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    """With `low`, a 95% interval of the mean."""
    is_incumbent: bool = False


@dataclass(slots=True, kw_only=True)
class _Event:
    """The base of all events."""

    KIND: ClassVar[str]
    time: float = 0.0


@dataclass(slots=True, kw_only=True)
class Opened(_Event):
    """A coordinator has taken the search over."""

    KIND = "opened"
    run: str
    signature: Signature
    seed: int
    max_trials: int | float | None
    """As the user gave it, since its text sets the width of trial ids."""
    workers: int
    workers_per_trial: int = 1
    timeout: float | None = None
    budget: float | None = None
    publishes_unfinished: bool = False
    scores_best_epoch: bool = False
    keeps_weights: bool = False
    config: str | None = None
    """A hash of `custom_config`."""
    code: str | None = None
    """A hash of the user's modules."""
    warnings: list[str] = field(default_factory=list)
    spans: list[int] = field(default_factory=list)
    """Of the examples, as ExampleGen numbers them."""


@dataclass(slots=True, kw_only=True)
class Extended(_Event):
    """A limit has been raised by hand. That holds in later runs too, until the user's own setting changes."""

    KIND = "extended"
    limit: Limit
    value: int


@dataclass(slots=True, kw_only=True)
class Proposed(_Event):
    """A new trial, with its values."""

    KIND = "proposed"
    trial: str
    values: Values
    warm: bool = False
    is_incumbent: bool = False
    """Whether it has the point that won the `warm_start` search."""
    repeats: str | None = None
    """The finalist that it runs again. No scheduler learns from such a run."""
    space: Space = field(default_factory=list)
    """The hyperparameters just learnt."""
    state: JsonObject | None = None
    """What a user's own oracle has changed in itself."""


@dataclass(slots=True, kw_only=True)
class Started(_Event):
    """A worker has begun an attempt at a trial."""

    KIND = "started"
    trial: str
    attempt: int
    worker: str


@dataclass(slots=True, kw_only=True)
class Declared(_Event):
    """A running trial has declared hyperparameters."""

    KIND = "declared"
    trial: str
    declarations: Space
    space: Space = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Progressed(_Event):
    """A trial has reported its objective."""

    KIND = "progress"
    trial: str
    step: int
    """The epochs that the trial has finished, over all its fits."""
    value: float
    fit: str = ""
    """Names the call of `fit`, so that it is compared only with the same phase, fold or execution of other trials."""
    at: float | None = None
    """How far this model's training has got, in planned epochs, if that is not `step`."""
    is_early: bool = False
    """Whether the trial's start has cost so much more than its training that stopping it now would save little."""

    @property
    def position(self) -> float:
        return self.step if self.at is None else self.at

    @property
    def is_inside_epoch(self) -> bool:
        return 0 < self.position < 1


@dataclass(slots=True, kw_only=True)
class Measured(_Event):
    """An epoch's logs."""

    KIND = "metrics"
    trial: str
    step: int
    metrics: dict[str, float]


@dataclass(slots=True, kw_only=True)
class Saved(_Event):
    """A trial has stored a checkpoint."""

    KIND = "saved"
    trial: str
    checkpoint: str


@dataclass(slots=True, kw_only=True)
class Led(_Event):
    """A running trial is ahead of all others, and has stored the weights that have this score."""

    KIND = "led"
    trial: str
    score: float
    weights: str


@dataclass(slots=True, kw_only=True)
class StopRequested(_Event):
    """A trial is to be stopped by hand, and to get no further attempt."""

    KIND = "stop_requested"
    trial: str


@dataclass(slots=True, kw_only=True)
class Finished(_Event):
    """An attempt has ended."""

    KIND = "finished"
    trial: str
    attempt: int
    outcome: Outcome
    retry: bool
    values: Values | None = None
    declarations: Space = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    message: str | None = None
    checkpoint: str | None = None
    weights: str | None = None


@dataclass(slots=True, kw_only=True)
class Displaced(_Event):
    """The trial can no longer be among those whose weights are kept."""

    KIND = "displaced"
    trial: str


@dataclass(slots=True, kw_only=True)
class Settled(_Event):
    """The scheduler has learnt a trial's result."""

    KIND = "settled"
    trial: str
    status: TrialStatus
    score: float | None = None
    best_step: int | float | None = None
    objectives: dict[str, float] = field(default_factory=dict)
    message: str | None = None
    spent: list[str] = field(default_factory=list)
    """The trials whose files nothing can need any more."""
    space: Space = field(default_factory=list)
    state: JsonObject | None = None


@dataclass(slots=True, kw_only=True)
class Ended(_Event):
    """The search has ended."""

    KIND = "ended"
    reason: EndReason
    error: str | None
    standings: list[Standing] = field(default_factory=list)
    """The winner's first."""


Event = (
    Opened
    | Extended
    | Proposed
    | Started
    | Declared
    | Progressed
    | Measured
    | Saved
    | Led
    | StopRequested
    | Finished
    | Settled
    | Displaced
    | Ended
)
_KINDS: dict[object, type[Event]] = {kind.KIND: kind for kind in get_args(Event)}


def without_repeats(history: Iterable[Event]) -> Iterator[Event]:
    repeats = set()
    for event in history:
        if isinstance(event, Proposed) and event.repeats:
            repeats.add(event.trial)
        if isinstance(event, Opened | Extended | Ended) or event.trial not in repeats:
            yield event


def to_json(event: Event) -> JsonObject:
    """Raises JournalError for an event that could not be read back."""
    try:
        return {"event": event.KIND, **jsonable.dump(event)}
    except ValueError as error:
        raise JournalError(f"A {event.KIND!r} event cannot be recorded: {str(error)[:300]}") from None


def from_json(stored: JsonObject) -> Event:
    try:
        return jsonable.load(_KINDS[stored.get("event")], stored)
    except (KeyError, ValueError) as error:
        raise JournalError(
            f"The journal has a {stored.get('event')!r} event that this tfx-flock cannot read ({str(error)[:300]}). "
            "Nothing was changed. Upgrade tfx-flock."
        ) from None
