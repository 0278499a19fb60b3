"""What an executor does with a step: open a run or take one over, see it through, and close it whatever happens."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic

from tfx.types import artifact_utils

from tfx_flock import cluster, jsonable
from tfx_flock.backends import fallbacks
from tfx_flock.backends import table as backends
from tfx_flock.backends.job import Backend, Job
from tfx_flock.compat import filesystems, table
from tfx_flock.errors import ConfigError, JobError
from tfx_flock.jsonable import JsonObject
from tfx_flock.launch import user_code
from tfx_flock.launch.jobs import Jobs, Work, job_for
from tfx_flock.launch.step import Step, uris
from tfx_flock.processes.children import environment, sigterm_raises
from tfx_flock.runtime import inherited, orphans, staging
from tfx_flock.runtime.program import Context, PlanT
from tfx_flock.runtime.user_code import unloaded_afterwards
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.storage import notes
from tfx_flock.storage.invocation import Invocation, new_token
from tfx_flock.storage.location import BRIEF_SECONDS, Location
from tfx_flock.storage.run import Run, State
from tfx_flock.storage.signals import Signal

_IN_PROCESS = threading.RLock()
"""Steps in this process take turns, as their patches, variables and modules are the whole process's."""


def shape(title: str, workers: int, parameter_servers: int = 0, evaluator: bool = False) -> Job:
    """A job's title and replica counts, which are known before its run is."""
    return Job("", title, "", "", workers, parameter_servers, evaluator)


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
    for index, choice in enumerate(fallbacks.choices(settings)):
        with fallbacks.naming(index):
            for uri in (str(state), *uris(step.inputs), *uris(step.outputs), *user_code.sources(step)):
                backends.connect(choice).check_reachable(uri)


@dataclass
class Launcher(Generic[PlanT]):
    """The owner of one try of a step, from its checks to its end."""

    step: Step
    settings: BackendSettings
    state: State
    shape: Job
    plan: PlanT
    has_outputs: Callable[[], bool]
    run_here: Callable[[Context[PlanT]], None]
    """Does the whole job in this process."""
    show_progress: Callable[[Run], None]
    progress: Callable[[Run], int]
    is_overspent: Callable[[Run], bool] = lambda _: False
    accept: Callable[[Run], None] = lambda _: None
    """Looks at the outputs of a job that has succeeded, and may yet fail the step."""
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
        step: Step = self.step
        run = self.state.new_run(step.execution)
        plugins = filesystems.plugin_environment([run.place.uri, *uris(step.inputs), *uris(step.outputs)])
        staged_bytes = staging.size_of(self.plan.staged_inputs) if backend.capacity().is_remote else 0
        self.shape = replace(self.shape, env=plugins, staged_bytes=staged_bytes)
        fallbacks.check(self.settings, job_for(run, self.shape, self.settings))  # Before anything is written.
        if backend.capacity().is_in_process:
            return self._run_in_process(backend, run), "in-process"
        with sigterm_raises():
            jobs = self._take_over() or self._jobs(run)
            self._run_jobs(backend, jobs, is_new=jobs.run is run)
        return jobs.run, str(jobs.name)

    def _run_jobs(self, backend: Backend, jobs: Jobs, is_new: bool) -> None:
        outcome: notes.JobOutcome = "cancelled"
        message = None
        try:
            invocation = self._record(backend, jobs) if is_new else jobs.run.invocation.read()
            with orphans.beating(jobs.run, invocation.orphan_timeout if invocation else None):
                jobs.see_through()
            if not self.has_outputs():
                raise JobError(
                    f"The job {jobs.name} finished, but its outputs are not here. Do replicas share this storage?"
                )
            self.accept(jobs.run)
            outcome = "succeeded"
        except Exception as error:
            outcome, message = "failed", str(error)
            with contextlib.suppress(OSError):
                if Signal.CANCELLED in jobs.run.within(0).signals():
                    outcome, message = "cancelled", None
            raise
        finally:
            jobs.close(outcome, message)

    def _run_in_process(self, backend: Backend, run: Run) -> Run:
        """User code's exceptions pass through as they are, for a debugger or a test to catch."""
        invocation, ending = self._record(backend, self._jobs(run)), notes.Closed("cancelled", None)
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
            self._relay(run.within(BRIEF_SECONDS))
            self.accept(run)
            ending = notes.Closed("succeeded", None)
        except Exception as error:
            ending = notes.Closed("failed", None, str(error))
            raise
        finally:
            self._relay(run.within(BRIEF_SECONDS))
            with contextlib.suppress(OSError):
                run.within(BRIEF_SECONDS).closed.write(ending)
        return run

    def _take_over(self) -> Jobs | None:
        for run in self.state.runs():
            if run.execution == self.step.execution and not run.closed.read():
                jobs = self._jobs(run)
                if jobs.take_over(self.has_outputs):
                    return jobs
                jobs.close("abandoned")
        return None

    def _jobs(self, run: Run) -> Jobs:
        return Jobs(self.step, run, self.settings, self.shape, Work(self._relay, self.progress, self.is_overspent))

    def _record(self, backend: Backend, jobs: Jobs) -> Invocation:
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
            orphan_timeout=orphans.timeout() if backend.capacity().is_remote else None,
        )
        jobs.run.invocation.write(invocation, private=True)
        jobs.record()
        return invocation

    def _relay(self, run: Run) -> None:
        with contextlib.suppress(OSError, ValueError):  # A line of progress is not worth the job.
            fresh = {name: run.announcement(name).read() for name in set(run.announcements()) - self._announced}
            self._announced.update(fresh)
            for announcement in sorted(filter(None, fresh.values()), key=lambda each: each.time):
                self.step.say(announcement.text)
            self.show_progress(run)
