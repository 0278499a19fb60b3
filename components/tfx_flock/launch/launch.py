"""What an executor does with a job: start it once, follow it, and end it whatever happens."""

from __future__ import annotations

import contextlib
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic

from tfx.types import artifact_utils

from tfx_flock import cluster, jsonable
from tfx_flock.backends import table as backends
from tfx_flock.backends.job import Backend, Job, JobState
from tfx_flock.compat import filesystems, table
from tfx_flock.errors import ConfigError, JobError
from tfx_flock.frameworks.tensorflow import imports
from tfx_flock.jsonable import JsonObject
from tfx_flock.launch import failures, user_code
from tfx_flock.launch.follow import Follower, Next
from tfx_flock.launch.step import Step, uris
from tfx_flock.processes.children import environment, sigterm_raises
from tfx_flock.runtime import inherited, staging
from tfx_flock.runtime.program import Context, PlanT
from tfx_flock.runtime.user_code import unloaded_afterwards
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.storage import notes
from tfx_flock.storage.invocation import Invocation, new_token
from tfx_flock.storage.location import BRIEF_SECONDS, Location
from tfx_flock.storage.polling import EXPECTANT_SECONDS, Backoff
from tfx_flock.storage.run import Run, State
from tfx_flock.storage.signals import Signal
from tfx_flock.storage.stores.base import Unavailable

_RELAY_SECONDS = 30.0
_LAST_WORDS_SECONDS = 2.0
_IN_PROCESS = threading.RLock()
"""Steps in this process take turns, as their patches, variables and modules are the whole process's."""


def shape(title: str, workers: int, parameter_servers: int = 0, evaluator: bool = False) -> Job:
    """A job's title and replica counts, which are known before its run is."""
    return Job("", title, "", "", workers, parameter_servers, evaluator)


def job_for(run: Run, shape: Job, settings: BackendSettings) -> Job:
    env = {**imports.keras_environment(), **filesystems.plugin_environment([run.place.uri]), **shape.env}
    # Or each replica, and each restart of one, would list a set of features in an order of its own.
    env["PYTHONHASHSEED"] = {**os.environ, **settings.env}.get("PYTHONHASHSEED") or "0"
    return replace(shape, key=run.key, module="tfx_flock.replica", argument=run.invocation.place.uri, env=env)


def check_surroundings(step: Step, settings: BackendSettings, state: State) -> None:
    """Raises ConfigError if a job started from here could not work."""
    for output in map(Location.of, uris(step.outputs)):
        if f"{state}/".startswith(f"{output}/"):
            raise ConfigError(f"The state directory {state} lies in the output {output}. Name another.")
    table.switched_off({**os.environ, **settings.env})
    backend = backends.connect(settings)
    if not backend.capacity().is_remote and (size := cluster.current().size) > 1:
        raise ConfigError(
            f"TF_CONFIG or CLUSTER_SPEC puts this step in a cluster of {size} replicas, each of which would "
            "run all of it. Run the step once, with a backend that starts the cluster, or unset the variable."
        )
    for uri in (str(state), *uris(step.inputs), *uris(step.outputs), *user_code.sources(step)):
        backend.check_reachable(uri)


def _add_time_in_queue(run: Run, seconds: float) -> None:
    with contextlib.suppress(OSError):
        note = run.within(BRIEF_SECONDS).queued
        note.write(notes.Duration(seconds + (note.read() or notes.Duration(0)).seconds))


@dataclass
class Launcher(Generic[PlanT]):
    """The owner of one step's job, from its submission to its end."""

    step: Step
    settings: BackendSettings
    state: State
    shape: Job
    plan: PlanT
    has_outputs: Callable[[], bool]
    run_here: Callable[[Context[PlanT]], None]
    """Does the whole job in this process."""
    show_progress: Callable[[Run], None]
    _announced: set[str] = field(default_factory=set)

    def run(self) -> tuple[Run, str]:
        """Returns the run and its job's name, once the job has succeeded and its outputs exist.

        Raises:
            JobError: with the cause. By then the job has been ended.
        """
        backend, env = backends.connect(self.settings), {**os.environ, **self.settings.env}
        read = {key: group for key, group in self.step.inputs.items() if key != "warm_start"}
        self.plan = replace(
            self.plan,
            staged_inputs=sorted({uri for uri in uris(read) if staging.is_needed(uri, env)}),
            staged_outputs=[uri for uri in uris(self.step.outputs) if staging.is_needed(uri, env)],
        )
        if self.plan.staged_outputs and self.shape.parameter_servers and backend.capacity().is_remote:
            raise ConfigError(
                f"Parameter servers save their own variables, and TensorFlow cannot write to "
                f"{self.plan.staged_outputs[0]}. Use a shared volume or gs://, or drop parameter_servers."
            )
        self.settings.hourly_cost(backend.machines(self.shape))  # Refuses a missing price before anything is written.
        if backend.capacity().is_in_process:
            return self._run_in_process(backend), "in-process"
        with sigterm_raises():
            run, name = self._reattach(backend) or (self.state.new_run(self.step.execution), None)
            ending = notes.Closed("cancelled", None)
            try:
                name = self._submit(backend, run, is_new=name is None)
                self._follow(backend, run, name)
                ending = notes.Closed("succeeded", None)
            except Exception as error:
                ending = notes.Closed("failed", None, str(error))
                with contextlib.suppress(OSError):
                    if Signal.CANCELLED in run.within(0).signals():
                        ending = notes.Closed("cancelled", None)
                raise
            finally:
                self._close(backend, run, replace(ending, job=name))
        return run, name

    def _run_in_process(self, backend: Backend) -> Run:
        """User code's exceptions pass through as they are, for a debugger or a test to catch."""
        run = self.state.new_run(self.step.execution)
        invocation, ending = self._record(backend, run), notes.Closed("cancelled", None)
        try:
            with (
                _IN_PROCESS,
                tempfile.TemporaryDirectory(prefix="tfx-flock-", ignore_cleanup_errors=True) as scratch,
                unloaded_afterwards(scratch),
                environment(self.settings.env),
                staging.staged(run, self.plan) as staged,
            ):
                context = Context("chief", run, invocation, self.plan, Path(scratch), staged=staged, is_in_process=True)
                with context.patches:
                    self.run_here(context)
            ending = notes.Closed("succeeded", None)
        except Exception as error:
            ending = notes.Closed("failed", None, str(error))
            raise
        finally:
            self._relay(run.within(BRIEF_SECONDS))
            with contextlib.suppress(OSError):
                run.within(BRIEF_SECONDS).closed.write(ending)
        return run

    def _reattach(self, backend: Backend) -> tuple[Run, str] | None:
        for run in self.state.runs():
            if run.execution != self.step.execution or run.closed.read():
                continue
            name = backend.find(run.key)
            if name and not run.signals().is_aborted:
                state = backend.status(name).state
                if not state.is_final or (state is JobState.SUCCEEDED and self.has_outputs()):
                    run.reattached.write(notes.Reattached(name))
                    return run, name
            self._close(backend, run, notes.Closed("abandoned", name))
        return None

    def _submit(self, backend: Backend, run: Run, is_new: bool) -> str:
        """Submitting an existing job again only makes what an interrupted executor left unmade."""
        step: Step = self.step
        plugins = filesystems.plugin_environment([run.place.uri, *uris(step.inputs), *uris(step.outputs)])
        job = job_for(run, replace(self.shape, env=plugins), self.settings)
        backend.render(job)  # Refuses what it can before anything is written.
        if is_new:
            self._record(backend, run)
        name = backend.submit(job)
        step.say(f"{'submitted' if is_new else 'reattached to'} job {name}; logs in {run.logs}")
        return name

    def _record(self, backend: Backend, run: Run) -> Invocation:
        step = self.step
        stock = {key: value for key, value in step.properties.items() if not key.startswith("flock_")}
        invocation = Invocation(
            kind=step.kind,
            title=step.title,
            inputs=artifact_utils.jsonify_artifact_dict(step.inputs),
            outputs=artifact_utils.jsonify_artifact_dict(step.outputs),
            properties=jsonable.load(JsonObject, stock),
            plan=replace(self.plan, inherited=inherited.capture()),
            is_remote=backend.capacity().is_remote,
            token=new_token(),
        )
        run.invocation.write(invocation, private=True)
        address = backends.address_of(self.settings)
        machines, here = backend.machines(self.shape), (socket.gethostname(), os.getpid())
        run.submitted.write(
            notes.Submitted(step.kind, step.title, address, *here, machines, self.settings.hourly_cost(machines))
        )
        return invocation

    def _follow(self, backend: Backend, run: Run, name: str) -> None:
        if link := backend.link(name):
            self.step.say(link)
        timeout = self.settings.timeout
        follower = Follower(timeout, backend.poll_seconds, Backoff(run.place, EXPECTANT_SECONDS), time.monotonic)
        relays = Backoff(run.place, _RELAY_SECONDS)
        while (decision := follower.decide()) is not Next.ENDED:
            match decision:
                case Next.ASK_BACKEND:
                    if follower.on_status(backend.status(name)):
                        self.step.say(f"job {follower.status}")
                    if seconds := follower.take_queued_seconds():
                        _add_time_in_queue(run, seconds)
                case Next.READ_SIGNALS:
                    with contextlib.suppress(Unavailable):
                        follower.on_signals(run.within(0).signals())
                    if relays.take():
                        self._relay(run.within(0))
                case Next.WAIT:
                    time.sleep(min(backend.poll_seconds, 0.2))
                case Next.ABORT:
                    raise failures.explain(self.step.node, run, name, None)
                case Next.TIME_OUT:
                    raise JobError(
                        f"The job {name} was still {follower.status} after {timeout:g} s, "
                        "and was cancelled. Raise the backend's `timeout` to allow more."
                    )
        signals = run.within(follower.patience).signals()
        self._relay(run)
        self.step.say(f"job {follower.status and follower.status.state.value}")
        # Once the outputs are written, a replica that is lost on its way out changes nothing.
        if Signal.FINISHED not in signals and (signals.is_aborted or not signals.has_model):
            raise failures.explain(self.step.node, run, name, follower.status)
        if not self.has_outputs():
            raise JobError(f"The job {name} finished, but its outputs are not here. Do replicas share this storage?")

    def _relay(self, run: Run) -> None:
        with contextlib.suppress(OSError, ValueError):  # A line of progress is not worth the job.
            fresh = {name: run.announcement(name).read() for name in set(run.announcements()) - self._announced}
            self._announced.update(fresh)
            for announcement in sorted(filter(None, fresh.values()), key=lambda each: each.time):
                self.step.say(announcement.text)
            self.show_progress(run)

    def _close(self, backend: Backend, run: Run, ending: notes.Closed) -> None:
        name = ending.job
        if ending.outcome != "succeeded":
            run = run.within(_LAST_WORDS_SECONDS)
            with contextlib.suppress(OSError):
                if not name and not run.submitted.read():
                    return
            # First, as this process may have only seconds left. It also stops a job that no listing shows yet.
            with contextlib.suppress(OSError):
                run.signal(Signal.STOPPED)
        try:
            # An interrupted `submit` may have made a job without returning its name.
            if name := name or backend.find(run.key):
                backend.cancel(name)
        except Exception as error:
            self.step.say(f"WARNING: could not cancel the job {name or run.key}, which may still run: {error}")
        try:
            run.closed.write(replace(ending, job=name))
        except OSError as error:
            self.step.say(f"WARNING: could not record how the job ended: {error}")
