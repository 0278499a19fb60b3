"""The small JSON files of a run, each with a `version` and a `time`."""

from __future__ import annotations

import enum
import os
import time
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from tfx_flock import jsonable
from tfx_flock.errors import FlockError
from tfx_flock.jsonable import JsonObject
from tfx_flock.storage.invocation import Kind
from tfx_flock.storage.location import Location

VERSION = 1

_T = TypeVar("_T")

JobOutcome = Literal["succeeded", "failed", "cancelled", "abandoned"]


class Cause(str, enum.Enum):
    """Why a job has ended early, as far as its backend can tell."""

    PERMANENT = "permanent"
    """Another job with the same settings would end the same way, or somebody has ended this one."""
    INTERRUPTED = "interrupted"
    """A replica was killed or lost, and the service did not start it again."""
    STOCKOUT = "stockout"
    """The service had no machines, or took them back."""
    WAITED_OUT = "waited_out"
    """Machines or quota were waited for, as long as the settings allow."""


@dataclass(frozen=True)
class Note(Generic[_T]):
    """The place of one such file, and what it holds."""

    place: Location
    kind: type[_T]

    def write(self, content: _T, *, private: bool = False) -> None:
        self.place.write_json({"version": VERSION, "time": time.time(), **jsonable.dump(content)}, private=private)

    def read(self) -> _T | None:
        try:
            stored = jsonable.load(JsonObject, self.place.read_json())
        except FileNotFoundError:
            return None
        if stored.get("version", VERSION) != VERSION:
            raise FlockError(
                f"{self.place} has version {stored['version']}, and this tfx-flock reads version {VERSION}. "
                "Install the same tfx-flock in the image as where the pipeline runs."
            )
        return jsonable.load(self.kind, stored)


@dataclass(frozen=True)
class Timed:
    """A note that says when it was written."""

    time: float = field(default=0.0, kw_only=True)
    """When it was written."""


@dataclass(frozen=True)
class Submitted(Timed):
    """Where a job was sent, and by which process."""

    kind: Kind
    title: str
    backend: JsonObject
    host: str
    pid: int
    machines: dict[str, int] = field(default_factory=dict)
    """How many of each type."""
    hourly_cost: float | None = None
    choice: int = 0
    """Which settings it has: 0 for the backend's own, and then its fallbacks."""
    timeout: float | None = None
    """The backend's, for all of the step's jobs."""


@dataclass(frozen=True)
class Lost(Timed):
    """The end of a job that had no result, and no failure on record."""

    job: str | None
    choice: int
    cause: Cause
    reason: str
    progress: int
    """A count that grows whenever the step saves work."""
    billed_until: float
    amendments: JsonObject = field(default_factory=dict)
    """Changes to its settings, for the jobs after it."""

    def __str__(self) -> str:
        return f"{self.job or 'A job'} {self.reason.strip().partition(os.linesep)[0]}"


@dataclass(frozen=True)
class Duration:
    """A number of seconds."""

    seconds: float


@dataclass(frozen=True)
class Reattached(Timed):
    """The job that a restarted executor has found."""

    job: str


@dataclass(frozen=True)
class Closed(Timed):
    """How a run has ended, and its last job."""

    outcome: JobOutcome
    job: str | None
    error: str | None = None


@dataclass(frozen=True)
class Failure(Timed):
    """The error that a process has failed with."""

    name: str
    message: str
    log: str | None = None
    """The process whose log tells more, if it is not the one that failed."""
    is_refusal: bool = False
    """Whether the message names a mistake and its fix, so that the log would add nothing."""


@dataclass(frozen=True)
class Announcement(Timed):
    """A line for the executor to print, once."""

    text: str


@dataclass(frozen=True)
class SearchResult(Timed):
    """The best score of a finished search, and where its results are."""

    best_score: float
    has_journal: bool
    results: str | None = None
    """The URI of `tuner_results`."""


@dataclass(frozen=True)
class Epoch:
    """One finished epoch of a fit."""

    done: int
    total: int
    logs: dict[str, float]
    is_last: bool
    is_step: bool = False
    """Whether it is a loop's own report, in which `done` and `total` count steps and are 0 where unknown."""
    weights: list[str] = field(default_factory=list)
    """In a Trainer, digests of the weights before and after the callbacks at its end."""

    def __str__(self) -> str:
        if not (self.total or self.is_step):
            return "a fit goes on unwatched"
        count = f"{'step' if self.is_step else 'epoch'} {self.done}{f'/{self.total}' if self.total else ''}"
        return " ".join([count if self.done else "metrics", *(f"{k}={v:.4g}" for k, v in self.logs.items())])


@dataclass(frozen=True)
class Trained:
    """What the chief has found of the weights that `run_fn` left."""

    restored: Epoch | None
    """The earlier epoch that they are from, with what `run_fn` has reported of these weights among its logs."""
    not_numbers: list[str]
    """The names of some that are NaN or infinite."""
    is_of_no_epoch: bool = False


@dataclass(frozen=True)
class Point:
    """The metrics of one step of a learning curve."""

    step: int
    time: float
    metrics: dict[str, float]


@dataclass(frozen=True)
class CurvePart:
    """The next points of a Trainer's learning curves."""

    points: list[Point]


@dataclass(frozen=True)
class Evaluation(Timed):
    """The evaluator's metrics for one checkpoint."""

    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Activity:
    """What a process's peers need to tell whether it has stalled with them."""

    worked_at: float
    stacks: str | None = None


@dataclass(frozen=True)
class Pointer:
    """The URI of a state directory that lies elsewhere."""

    uri: str


@dataclass(frozen=True)
class Readiness:
    """What a member of a gang tells the others as it joins a generation."""

    address: str | None = None
    cause: str | None = None
    """Why the gang restarts, from the member that it began with."""
    symptom: str | None = None
    """The same, from a member that only lost its peers."""
    log: str = ""
    gpus: list[str] = field(default_factory=list)
    host: str = ""
    ports: dict[str, int] = field(default_factory=dict)
    """Free ones at `host`, where the gang meets if this member is its first."""
