"""What an executor does with a job: start it once, follow it, and end it whatever happens."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tfx_flock import cluster
from tfx_flock.errors import ConfigError, JobError
from tfx_flock.jobs import backends
from tfx_flock.jobs.job import Backend, Job, State, Status
from tfx_flock.jobs.watch import watch
from tfx_flock.processes.children import environment, sigterm_raises
from tfx_flock.settings.backend import BackendSettings, Local
from tfx_flock.steps import imports, logs, user_code
from tfx_flock.steps.run import STATE_FOLDER, Invocation, Run, is_aborted
from tfx_flock.steps.task import Task
from tfx_flock.storage import Location

Artifacts = dict[str, list[Any]]

_QUOTED_LINES = 15


@dataclass(frozen=True)
class Step:
    """One execution of a component."""

    kind: str
    inputs: Artifacts
    outputs: Artifacts
    properties: Mapping[str, Any]
    context: Any

    @property
    def node(self) -> str:
        node = self.context and self.context.pipeline_node
        return str(node.node_info.id) if node else self.kind.title()

    @property
    def title(self) -> str:
        pipeline = self.context and self.context.pipeline_info
        return f"{pipeline.id}-{self.node}" if pipeline else self.node

    @property
    def execution(self) -> str:
        """The same for an executor that restarts, and different for any other execution."""
        return hashlib.sha256(json.dumps(sorted(_uris(self.outputs))).encode()).hexdigest()[:12]

    def output(self, key: str) -> Location:
        if len(self.outputs.get(key, ())) != 1:
            raise ConfigError(f"The {self.kind.title()} needs exactly one output artifact called {key!r}.")
        return Location.of(self.outputs[key][0].uri)

    def default_state(self, key: str) -> Location:
        """Near the output `key` and outside it, because TFX deletes the outputs of a step that fails."""
        output = self.output(key)
        if output.parent.name != key:
            return output.parent / STATE_FOLDER / output.name
        # A retry within one pipeline run gets a new execution id, and should find the same state.
        run_id = self.context and self.context.pipeline_run_id
        return output.parent.parent / STATE_FOLDER / re.sub(r"[^\w.-]", "-", run_id or output.name)

    def say(self, line: str) -> None:
        print(f"[{self.node}] {line}", file=sys.stderr, flush=True)


def job_for(run: Run, shape: Job) -> Job:
    """`shape` gives the title and the replica counts."""
    from tfx_flock.compat import filesystems

    env = {**imports.keras_environment(), **filesystems.plugin_environment([run.place.uri]), **shape.env}
    return replace(shape, key=run.key, module="tfx_flock.replica", argument=run.invocation_file.uri, env=env)


def shape(title: str, workers: int, parameter_servers: int = 0, evaluator: bool = False) -> Job:
    return Job("", title, "", "", workers, parameter_servers, evaluator)


def check_surroundings(step: Step, settings: BackendSettings, state: Location) -> None:
    """Raises ConfigError if a job started from here could not work."""
    for output in map(Location.of, _uris(step.outputs)):
        if f"{state.uri}/".startswith(f"{output.uri}/"):
            raise ConfigError(f"The state directory {state} lies in the output {output}. Name another.")
    if isinstance(settings, Local) and (size := cluster.current().size) > 1:
        raise ConfigError(
            f"TF_CONFIG or CLUSTER_SPEC puts this step in a cluster of {size} replicas, each of which would "
            "run all of it. Run the step once, with a backend that starts the cluster, or unset the variable."
        )
    backend = backends.connect(settings)
    for uri in (state.uri, *_uris(step.inputs), *_uris(step.outputs), *user_code.sources(step.properties)):
        backend.check_reachable(uri)


@dataclass
class Launch:
    step: Step
    settings: BackendSettings
    state: Location
    shape: Job
    plan: dict[str, Any]
    has_outputs: Callable[[], bool]
    run_here: Callable[[Task], None]
    """Does the whole job in this process."""
    _told: set[str] = field(default_factory=set)

    def run(self, show_progress: Callable[[Run], None]) -> tuple[Run, str]:
        """Returns the run and its job's name, once the job has succeeded and its outputs exist.

        Raises:
            JobError: with the cause. By then the job has been ended.
        """
        if self.settings.is_in_process:
            return self._run_in_process(show_progress), "in-process"
        backend = backends.connect(self.settings)
        with sigterm_raises():
            run, name = self._reattach(backend) or (Run.new(self.state, self.step.execution), None)
            ending: dict[str, str] = {"outcome": "cancelled"}
            try:
                name = self._submit(backend, run, is_new=name is None)
                self._follow(backend, run, name, show_progress)
                ending = {"outcome": "succeeded"}
            except Exception as error:
                if "cancelled" not in run.signals():
                    ending = {"outcome": "failed", "error": str(error)}
                raise
            finally:
                self._close(backend, run, name, ending)
        return run, name

    def _run_in_process(self, show_progress: Callable[[Run], None]) -> Run:
        """User code's exceptions pass through as they are, for a debugger or a test to catch."""
        run = Run.new(self.state, self.step.execution)
        invocation, ending = self._record(run), {"outcome": "cancelled"}
        try:
            with (
                tempfile.TemporaryDirectory(prefix="tfx-flock-", ignore_cleanup_errors=True) as scratch,
                user_code.unloaded_afterwards(scratch),
                environment(self.settings.env),
            ):
                self.run_here(Task("", "chief", run, invocation, scratch))
            ending = {"outcome": "succeeded"}
        except Exception as error:
            ending = {"outcome": "failed", "error": str(error)}
            raise
        finally:
            self._relay(run, show_progress)
            run.note("closed", {**ending, "job": None})
        return run

    def _record(self, run: Run) -> Invocation:
        from tfx.types import artifact_utils

        from tfx_flock.steps import ambience

        step = self.step
        properties = {key: value for key, value in step.properties.items() if not key.startswith("flock_")}
        inputs, outputs = map(artifact_utils.jsonify_artifact_dict, (step.inputs, step.outputs))
        plan, is_remote = {**self.plan, "ambience": ambience.capture()}, not isinstance(self.settings, Local)
        invocation = Invocation(step.kind, step.title, inputs, outputs, properties, plan, is_remote)
        run.write_invocation(invocation)
        owner = {"host": socket.gethostname(), "pid": os.getpid()}
        run.note(
            "job", {"kind": step.kind, "title": step.title, "backend": backends.address_of(self.settings), **owner}
        )
        return invocation

    def _relay(self, run: Run, show_progress: Callable[[Run], None]) -> None:
        with contextlib.suppress(OSError, ValueError):  # A line of progress is not worth the job.
            fresh = {
                name: (run.place / "notices" / name).read_json()
                for name in set((run.place / "notices").names()) - self._told
            }
            self._told.update(fresh)
            for notice in sorted(fresh.values(), key=lambda notice: notice["time"]):
                self.step.say(notice["text"])
            show_progress(run)

    def _reattach(self, backend: Backend) -> tuple[Run, str] | None:
        for run in Run.all_in(self.state):
            if run.execution != self.step.execution or run.read_note("closed"):
                continue
            name = backend.find(run.key)
            if name and not is_aborted(run.signals()):
                state = backend.status(name).state
                if not state.is_final or (state is State.SUCCEEDED and self.has_outputs()):
                    run.note("reattached", {"job": name})
                    return run, name
            self._close(backend, run, name, {"outcome": "abandoned"})
        return None

    def _submit(self, backend: Backend, run: Run, is_new: bool) -> str:
        """Submitting an existing job again only makes what an interrupted executor left unmade."""
        from tfx_flock.compat import filesystems

        step = self.step
        plugins = filesystems.plugin_environment([run.place.uri, *_uris(step.inputs), *_uris(step.outputs)])
        job = job_for(run, replace(self.shape, env=plugins))
        backend.render(job)  # Refuses what it can before anything is written.
        if is_new:
            self._record(run)
        name = backend.submit(job)
        step.say(f"{'submitted' if is_new else 'reattached to'} job {name}; logs in {run.logs}")
        return name

    def _follow(self, backend: Backend, run: Run, name: str, show_progress: Callable[[Run], None]) -> None:
        if link := backend.link(name):
            self.step.say(link)
        next_look, aborted_at = 0.0, None
        # A service can take a minute to say why a job failed.
        patience = 10 + 12 * backend.poll_seconds

        def on_tick() -> None:
            nonlocal next_look, aborted_at
            if time.monotonic() < next_look:
                return
            next_look = time.monotonic() + 5 * self.state.poll_seconds
            signals = run.signals()
            if is_aborted(signals) and "finished" not in signals:
                aborted_at = aborted_at or time.monotonic()
                if "cancelled" in signals or time.monotonic() - aborted_at > patience:
                    raise self._failure(run, name, None)
            self._relay(run, show_progress)

        status = watch(backend, name, self.settings.timeout, self.step.say, on_tick)
        self._relay(run, show_progress)
        self.step.say(f"job {status.state.value}")
        # Once the outputs are written, a replica that is lost on its way out changes nothing.
        if "finished" not in run.signals():
            raise self._failure(run, name, status)
        if not self.has_outputs():
            raise JobError(f"The job {name} finished, but its outputs are not here. Do replicas share this storage?")

    def _failure(self, run: Run, name: str, status: Status | None) -> JobError:
        failure = run.first_failure()
        if failure:
            lines = [f"{self.step.node} failed in {failure['name']}:", failure["message"].rstrip()]
            log, told = f"{failure.get('log', failure['name'])}.log", set(failure["message"].splitlines())
            if untold := [line for line in logs.tail(run.logs / log, 20_000).splitlines() if line not in told]:
                lines += [f"The end of {log}:", *(line[:500] for line in untold[-_QUOTED_LINES:])]
        elif "cancelled" in run.signals():
            lines = [f"{self.step.node} was cancelled with `tfx-flock cancel`."]
        else:
            lines = [f"{self.step.node} ended without its outputs."]
            for log in run.logs.names()[:4]:
                if text := logs.tail(run.logs / log, 1000):
                    lines += [f"The end of {log}:", text]
        if status:
            # A replica's own output repeats the failure, so the first line is enough beside it.
            lines.append(f"The job {name} {str(status).splitlines()[0] if failure else status}")
        return JobError("\n".join([*lines, f"Logs: {run.logs}"]))

    def _close(self, backend: Backend, run: Run, name: str | None, ending: dict[str, str]) -> None:
        if not name and not run.read_note("job"):
            return
        if ending["outcome"] != "succeeded":
            # First, as this process may have only seconds left. It also stops a job that no listing shows yet.
            with contextlib.suppress(OSError):
                run.signal("stopped")
        try:
            # An interrupted `submit` may have made a job without returning its name.
            if name := name or backend.find(run.key):
                backend.cancel(name)
        except Exception as error:
            self.step.say(f"WARNING: could not cancel the job {name or run.key}, which may still run: {error}")
        run.note("closed", {**ending, "job": name})


def _uris(artifacts: Artifacts) -> Iterator[str]:
    return (artifact.uri for group in artifacts.values() for artifact in group)
