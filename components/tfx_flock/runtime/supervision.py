"""What a replica's supervisor works with, whichever step it serves."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Generic

from tfx_flock.cluster import Cluster
from tfx_flock.processes.children import Children, Environment, Exit
from tfx_flock.recovery import notice
from tfx_flock.runtime import logs, orphans, program
from tfx_flock.runtime.program import Context, Milestone, PlanT, Program
from tfx_flock.storage.invocation import Invocation
from tfx_flock.storage.location import Location
from tfx_flock.storage.polling import EXPECTANT_SECONDS, QUIET_SECONDS, Backoff
from tfx_flock.storage.run import Run
from tfx_flock.storage.signals import Arrived, Left, Replaced, Signal, Signals
from tfx_flock.storage.stores.base import StorageError, Unavailable
from tfx_flock.storage.submission import NUMBER_VARIABLE

_DEPARTURE_SECONDS = 10.0


class Aborted(Exception):
    """The job has failed or been cancelled, and the reason is on record."""


class Superseded(Exception):
    """The news that this replica was given up for lost, as after a partition, and has been replaced."""


class JobReplaced(Superseded):
    """The same news of this replica's whole job."""


class Supervision(Generic[PlanT]):
    """One replica's child processes, logs and signals."""

    def __init__(self, run: Run, invocation: Invocation, plan: PlanT, cluster: Cluster, scratch: Path) -> None:
        self.run, self.invocation, self.cluster, self.scratch = run, invocation, cluster, scratch
        self.plan: PlanT = plan
        self.logs = logs.Logs(run.logs, scratch, invocation.is_remote)
        self.children = Children(plan.frozen_after)
        self.signals = Signals()
        self._arrival: Arrived | None = None
        self.looks = Backoff(run.place, QUIET_SECONDS)
        self.staged: Path | None = None
        self._contexts: dict[str, Context[PlanT]] = {}
        self._replacement = Replaced(int(os.environ.get(NUMBER_VARIABLE, "1")))
        patience = invocation.orphan_timeout if cluster.is_chief else None
        self._executor = orphans.ExecutorWatch(run, patience) if patience else None

    @property
    def is_finished(self) -> bool:
        return Signal.FINISHED in self.signals

    @property
    def is_superseded(self) -> bool:
        return self._replacement in self.signals or bool(self._arrival and self.signals.supersede(self._arrival))

    def arrive(self) -> None:
        self._arrival = self.run.signals().next_arrival(self.cluster.name)
        self.run.signal(self._arrival)

    def depart(self) -> None:
        """The chief's exit ends the job, so it lets the replicas that have arrived finish first."""
        if not self.cluster.is_chief:
            with contextlib.suppress(OSError):
                self.run.within(0).signal(Left(self.cluster.name))
            return
        deadline, looks = time.monotonic() + _DEPARTURE_SECONDS, Backoff(self.run.place, 1.0)
        with contextlib.suppress(OSError):
            while self.cluster.size > 1 and time.monotonic() < deadline and self._signals_now().present - {"chief"}:
                looks.sleep()

    def start(self, name: str, what: Program, env: Environment, *, has_peers: bool = False) -> int:
        """Starts a process with an empty scratch folder, and returns its id."""
        if name in self._contexts:
            shutil.rmtree(self._contexts[name].scratch, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.scratch))
        context = Context(name, self.run, self.invocation, self.plan, folder, has_peers, self.staged)
        self._contexts[name] = context
        return self.children.start(name, functools.partial(program.execute, what, context), self.logs.path(name), env)

    def pass_on_notice(self, names: Iterable[str]) -> None:
        """Gives these processes the time to save, unless the job is over anyway."""
        with contextlib.suppress(OSError):
            # A store that hangs must not use up the notice.
            self.signals = self._signals_now() if self.run.place.is_nearby else self.signals
        if not (self.is_finished or self.signals.is_aborted):
            self.children.stop(names, notice.GRACE_SECONDS + 1)

    def scratch_of(self, name: str) -> Path:
        return self._contexts[name].scratch

    def has_reached(self, name: str, stage: Milestone) -> bool:
        return self._contexts[name].has_reached(stage)

    def end_of_log(self, name: str) -> str:
        return logs.tail(Location.of(self.logs.path(name)))

    def expect_news(self) -> None:
        """For a replica that has done its part, and now waits for the others."""
        if self.looks.longest > EXPECTANT_SECONDS:
            self.looks.longest = EXPECTANT_SECONDS
            self.looks.hurry()

    def step(self) -> list[Exit]:
        """Waits a moment, and returns the children that have ended. Raises what `look` does."""
        ended = self.children.reap(0.1)
        self.logs.sync()
        if self._executor and not self.is_finished:
            self._executor.check()
        for name in (child.name for child in ended if child.name in self._contexts):
            if failure := self._contexts[name].unrecorded_failure():
                raise StorageError(failure)
        if ended:
            self.look()
        elif self.looks.take():
            with contextlib.suppress(Unavailable):
                self.glance()
        return ended

    def look(self) -> None:
        """Waits out an outage. Raises Aborted or Superseded."""
        self._heed(self.run.signals())

    def glance(self) -> None:
        """As `look`, with one try."""
        self._heed(self._signals_now())

    def _signals_now(self) -> Signals:
        return self.run.within(0).signals()

    def _heed(self, signals: Signals) -> None:
        if signals != self.signals and self.looks.longest <= EXPECTANT_SECONDS:
            self.looks.hurry()
        self.signals = signals
        if self.is_finished:
            return
        if self.signals.is_aborted:
            raise Aborted
        if self._replacement in signals:
            raise JobReplaced
        if self.is_superseded:
            raise Superseded
