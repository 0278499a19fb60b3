"""A process that runs user code for a replica, and how it tells its supervisor why it ended."""

from __future__ import annotations

import enum
import importlib
import re
import tempfile
import traceback
from dataclasses import dataclass, field
from typing import Any

from tfx_flock.compat import exit_handlers
from tfx_flock.errors import FlockError, JobError
from tfx_flock.steps import imports
from tfx_flock.steps.run import Invocation, Run

# How TensorFlow words an error that began on another machine.
_PEER_PHRASES = ("Collective ops is aborted", "coordination service", "Coordination service", "/job:")
_PEER_ERRORS = (
    "UnavailableError",
    "AbortedError",
    "CancelledError",
    "DeadlineExceededError",
    "PSUnavailableError",
)


class Ending(enum.IntEnum):
    """Exit statuses that user code is unlikely to give. Any other means a crash."""

    DONE = 80
    FAILED = 81
    RETIRED = 82
    PEER_LOST = 83


class Blamed(JobError):
    """A failure whose story is in another process's log."""

    def __init__(self, message: str, process: str | None) -> None:
        super().__init__(message)
        self.process = process


def is_peer_error(text: str) -> bool:
    """Whether a traceback ends in TensorFlow's news of another replica's trouble."""
    final = text.rpartition("\ntensorflow.python.")[2] if "\ntensorflow.python." in text else ""
    kind = final.partition(":")[0].rpartition(".")[2]
    return "Collective ops is aborted" in final or (
        kind in _PEER_ERRORS and any(phrase in final for phrase in (*_PEER_PHRASES, "ollective"))
    )


@dataclass(frozen=True)
class Task:
    entry: str
    """`module:function`, imported only once the right Keras has been."""
    name: str
    run: Run
    invocation: Invocation
    scratch: str
    """A folder on this machine, for this process alone."""
    has_peers: bool = False
    details: dict[str, Any] = field(default_factory=dict)

    def artifacts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The step's inputs and outputs."""
        from tfx.types import artifact_utils

        invocation = self.invocation
        return artifact_utils.parse_artifact_dict(invocation.inputs), artifact_utils.parse_artifact_dict(
            invocation.outputs
        )

    def __call__(self) -> int:
        tempfile.tempdir = self.scratch
        try:
            imports.preload()
            self._settle_in()
            module, _, function = self.entry.partition(":")
            ending: Ending = getattr(importlib.import_module(module), function)(self)
        except BaseException as error:
            text = traceback.format_exc()
            print(text, flush=True)
            if self.has_peers and is_peer_error(text):
                return Ending.PEER_LOST
            message = str(error) if isinstance(error, FlockError) and not error.__cause__ else text
            self.run.fail(self.name, message, error.process if isinstance(error, Blamed) else None)
            ending = Ending.FAILED
        exit_handlers.run()
        return ending

    def _settle_in(self) -> None:
        from tfx_flock.steps import ambience, console

        properties = self.invocation.properties
        source = properties.get("module_path") or properties.get("run_fn") or properties.get("tuner_fn") or ""
        console.relay_warnings(self.run.notice, re.split(r"[.@]", source)[0] or "tfx_flock")
        console.refuse_breakpoints()
        if carried := self.invocation.plan.get("ambience"):
            ambience.restore(carried)
