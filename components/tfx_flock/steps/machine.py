"""What a replica's supervisor works with, whichever step it serves."""

from __future__ import annotations

import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from tfx_flock.cluster import Cluster
from tfx_flock.processes.children import Children, Environment, Exit
from tfx_flock.steps.logs import Logs
from tfx_flock.steps.run import Invocation, Run, is_aborted
from tfx_flock.steps.task import Task

_DEPARTURE_SECONDS = 10.0


class Aborted(Exception):
    """The job has failed or been cancelled, and the reason is on record."""


class Machine:
    def __init__(self, run: Run, invocation: Invocation, cluster: Cluster, scratch: Path) -> None:
        self.run, self.invocation, self.cluster, self.scratch = run, invocation, cluster, scratch
        self.logs = Logs(run.logs, scratch, invocation.is_remote)
        self.children = Children(invocation.plan["frozen_after"])
        self.signals: set[str] = set()
        self._next_look = 0.0
        self._folders: dict[str, str] = {}

    @property
    def is_finished(self) -> bool:
        return "finished" in self.signals

    def start(self, name: str, entry: str, env: Environment, *, has_peers: bool = False, **details: Any) -> int:
        """Starts a task with an empty scratch folder, and returns its process id."""
        if name in self._folders:
            shutil.rmtree(self._folders[name], ignore_errors=True)
        folder = self._folders[name] = tempfile.mkdtemp(prefix=f"{name}-", dir=self.scratch)
        task = Task(entry, name, self.run, self.invocation, folder, has_peers, details)
        return self.children.start(name, task, self.logs.path(name), env)

    def scratch_of(self, name: str) -> Path:
        return Path(self._folders[name])

    def step(self) -> list[Exit]:
        """Waits a moment, and returns the children that have ended.

        Raises:
            Aborted: something has failed the job, here or elsewhere.
        """
        ended = self.children.reap(0.1)
        self.logs.sync()
        if ended or time.monotonic() >= self._next_look:
            self.look()
        return ended

    def look(self) -> None:
        self._next_look = time.monotonic() + 2 * self.run.place.poll_seconds
        self.signals = self.run.signals()
        if is_aborted(self.signals) and not self.is_finished:
            raise Aborted

    def see_peers_out(self) -> None:
        """The chief's exit ends the job, so it lets the replicas that have arrived finish first."""
        deadline = time.monotonic() + _DEPARTURE_SECONDS
        while self.cluster.size > 1 and time.monotonic() < deadline:
            signals = self.run.signals()
            here = {name.partition(".")[2] for name in signals if name.startswith("arrived.")} - {"chief"}
            if all(f"left.{name}" in signals for name in here):
                return
            time.sleep(self.run.place.poll_seconds / 2)
