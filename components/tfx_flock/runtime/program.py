"""What a replica's process runs, and how the process tells its supervisor why it ended."""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import pkgutil
import re
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import threadpoolctl

from tfx_flock import frameworks
from tfx_flock.compat import exit_handlers, table
from tfx_flock.errors import ConfigError, FlockError, JobError
from tfx_flock.frameworks.tensorflow import imports
from tfx_flock.processes import activity
from tfx_flock.recovery import notice
from tfx_flock.runtime import inherited, staging
from tfx_flock.storage.invocation import Invocation, SearchPlan, TrainingPlan
from tfx_flock.storage.location import BRIEF_SECONDS, is_local
from tfx_flock.storage.run import Run
from tfx_flock.storage.stores.base import StorageError

if TYPE_CHECKING:
    from tfx import types

PlanT = TypeVar("PlanT", SearchPlan, TrainingPlan)
Artifacts = dict[str, list["types.Artifact"]]

_FAILURE = "failure.txt"


class Ending(enum.IntEnum):
    """The exit statuses of our processes, which user code is unlikely to give. Any other means a crash."""

    DONE = 80
    FAILED = 81
    RETIRED = 82
    PEER_LOST = 83
    ON_NOTICE = notice.EXIT_STATUS


class Milestone(enum.Enum):
    """How far a process has got, which its supervisor can see even once it is dead."""

    READY = "ready"
    """The user's `tuner_fn` has returned."""
    CLOSING = "closing"
    """The user's work after the last trial has begun, or `run_fn` has returned."""


class Blamed(JobError):
    """A failure whose story is in another process's log."""

    def __init__(self, message: str, process: str | None) -> None:
        super().__init__(message)
        self.process = process


@dataclass(frozen=True)
class Context(Generic[PlanT]):
    """What one process knows of its job."""

    name: str
    run: Run
    invocation: Invocation
    plan: PlanT
    scratch: Path
    """A folder on this machine, for this process alone."""
    has_peers: bool = False
    staged: Path | None = None
    """The folder that holds this machine's copies of the artifacts that TensorFlow cannot reach."""
    is_in_process: bool = False
    """Whether this is the pipeline's own process."""

    @functools.cached_property
    def patches(self) -> table.Patches:
        return table.Patches(self.run.say)

    def inputs(self) -> Artifacts:
        inputs = _parse(self.invocation.inputs)
        for artifact in (artifact for group in inputs.values() for artifact in group):
            artifact.uri = staging.copy_of(artifact.uri, self.plan, self.staged)
        return inputs

    def outputs(self) -> Artifacts:
        return _parse(self.invocation.outputs)

    @property
    def is_beside_state(self) -> bool:
        """Whether the state directory is on the machine that this process, and any in its place, runs on."""
        return self.run.place.is_nearby and not self.invocation.is_remote

    def outlasts_restart(self, uri: str) -> bool:
        is_ours = uri.startswith((str(self.scratch), str(self.staged or self.scratch)))
        return not is_local(uri) or not (self.invocation.is_remote or is_ours)

    def reach(self, stage: Milestone) -> None:
        (self.scratch / stage.value).touch()

    def has_reached(self, stage: Milestone) -> bool:
        return (self.scratch / stage.value).exists()

    def fail(self, error: BaseException, message: str) -> None:
        """Where the store is what has failed, only the supervisor can be told."""
        run = self.run.within(BRIEF_SECONDS) if isinstance(error.__cause__ or error, StorageError) else self.run
        try:
            log = error.process if isinstance(error, Blamed) else None
            run.fail(self.name, message, log, is_refusal=isinstance(error, ConfigError))
        except OSError as refusal:
            (self.scratch / _FAILURE).write_text(f"{self.name} failed:\n{message[-2000:]}\n{refusal}", errors="replace")

    def unrecorded_failure(self) -> str | None:
        return (self.scratch / _FAILURE).read_text() if (self.scratch / _FAILURE).exists() else None


@dataclass(frozen=True)
class Program:
    """A function that takes a Context and `arguments`, and returns an Ending.

    It is named, as `MODULE:FUNCTION`, since nothing may import TensorFlow before the right Keras is chosen.
    """

    function: str
    arguments: tuple[object, ...] = ()


def execute(program: Program, context: Context[PlanT]) -> int:
    """All that a new process does."""
    tempfile.tempdir = str(context.scratch)
    activity.show_in(context.scratch)
    notice.NOTICE.is_supervised = True
    try:
        imports.preload()
        _settle_in(context)
        ending: Ending = pkgutil.resolve_name(program.function)(context, *program.arguments)
    except BaseException as error:
        text = traceback.format_exc()
        with contextlib.suppress(OSError):  # The log may be on the disk that is full.
            print(text, flush=True)
        if notice.NOTICE.is_given:  # An error that the notice did not cause will come again.
            notice.NOTICE.exit()
        if context.has_peers and frameworks.is_lost_peer(text):
            return Ending.PEER_LOST
        message = str(error) if isinstance(error, FlockError) and not error.__cause__ else text
        context.fail(error, message)
        ending = Ending.FAILED
    exit_handlers.run()
    return ending


def _settle_in(context: Context[PlanT]) -> None:
    if (threads := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()).isdigit():
        threadpoolctl.threadpool_limits(int(threads))  # NumPy read the variable before the fork.
    properties = context.invocation.properties
    source = properties.get("module_path") or properties.get("run_fn") or properties.get("tuner_fn") or ""
    package = re.split(r"[.@]", str(source))[0] or "tfx_flock"
    context.patches.install(table.CONSOLE, context.run.within(0).announce, package)
    if context.plan.inherited:
        inherited.restore(context.plan.inherited, context.patches)


def _parse(text: str) -> Artifacts:
    from tfx.types import artifact_utils

    return dict(artifact_utils.parse_artifact_dict(text))
