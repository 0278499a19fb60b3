"""What a backend is asked to run, and what it promises."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from tfx_flock.cluster import Role
from tfx_flock.errors import JobError
from tfx_flock.jsonable import JsonObject
from tfx_flock.settings.base import MAX_REPLICAS
from tfx_flock.storage.notes import Cause

KEY_LABEL = "tfx-flock-run"
GPUS_VARIABLE = "TFX_FLOCK_GPUS"
"""How many GPUs a backend has asked for, for the replica that has this variable."""
STARTED_LINE = "The replica has started."
"""In a replica's own output, once it has imported all that it needs."""
FAILED_EXIT = 1
"""A replica's status for an error that running it again would repeat."""


@dataclass(frozen=True)
class Job:
    """The command `python -m MODULE ARGUMENT`, to be run once for each replica.

    The module has `main(argv) -> int`, and `preload()` for imports that replicas on one machine share.
    """

    key: str
    """Identifies the job: hexadecimal digits, so valid in any label or name."""
    title: str
    module: str
    argument: str
    workers: int = 1
    """Counts the chief."""
    parameter_servers: int = 0
    evaluator: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    staged_bytes: int = 0
    """The size of the inputs that each machine copies to its disk."""

    @property
    def counts(self) -> dict[Role, int]:
        """The roles that the job has, in pool order."""
        counts: dict[Role, int] = {
            "chief": 1,
            "worker": self.workers - 1,
            "ps": self.parameter_servers,
            "evaluator": int(self.evaluator),
        }
        return {role: count for role, count in counts.items() if count}

    @property
    def command(self) -> list[str]:
        return ["python", "-m", self.module, self.argument]


class JobState(enum.Enum):
    """Where a job stands, in terms that every backend has."""

    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self not in (JobState.PENDING, JobState.RUNNING)


@dataclass(frozen=True)
class Status:
    """A job's state, with the backend's reason for it."""

    state: JobState
    reason: str = ""
    is_queued: bool = False
    """Whether it holds no machines, and so costs nothing."""
    is_short: bool = False
    """Whether it runs, while some of its replicas still wait for a machine."""
    cause: Cause = Cause.PERMANENT
    """Of a failure."""
    exit_code: int | None = None
    """Of the replica that it failed with."""
    ended_at: float | None = None
    """In seconds since 1970, where the service says."""
    amendments: JsonObject = field(default_factory=dict)
    """Changes to the settings, with which another job would not fail as this one did."""

    def __str__(self) -> str:
        return f"{self.state.value}: {self.reason}" if self.reason else self.state.value


class Forbidden(JobError):
    """A request that the account has no right to make."""


class NoQuota(JobError):
    """The service has refused a job for lack of quota, for as long as it was worth asking."""


@dataclass(frozen=True)
class Capacity:
    """What a step must know of a backend to lay out its job."""

    is_remote: bool
    workers_per_replica: int
    """Of a search."""
    max_workers: int = MAX_REPLICAS
    given_counts: Mapping[Role, int] = field(default_factory=dict)
    """The replicas of each role, where the user has laid out the cluster by hand."""
    image: str | None = None
    has_reduction_server: bool = False
    is_in_process: bool = False
    """The step then does the work itself, and submits nothing."""


class Backend(Protocol):
    """Runs jobs.

    A job succeeds when its chief exits with 0, and fails when any replica exits with `FAILED_EXIT`.
    Either way the other replicas are stopped. A replica that is killed is started again, or else the job fails
    with the cause `INTERRUPTED`.
    """

    poll_seconds: float

    def capacity(self) -> Capacity: ...

    def render(self, job: Job) -> dict[str, object]:
        """The request that `submit` would send. Has no effects."""

    def machines(self, job: Job) -> dict[str, int]:
        """How many of each type it holds. Has no effects."""

    def check_reachable(self, uri: str) -> None:
        """Raises ConfigError for a path that the job's replicas could not open."""

    def link(self, name: str) -> str | None:
        """Where a person can look at the job."""

    def submit(self, job: Job) -> str:
        """Starts the job once, even if a reply is lost, and returns its name. May raise NoQuota."""

    def find(self, key: str) -> str | None:
        """The name of the job that was submitted with this key."""

    def status(self, name: str) -> Status: ...

    def cancel(self, name: str) -> None:
        """Ends the job if it runs, and frees what it holds. Safe to repeat. Its status is final once that is done."""
