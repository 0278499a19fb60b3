"""Submits the doctor's job, follows it, and ends it whatever happens."""

from __future__ import annotations

import contextlib
import math
import os
import secrets
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

from tfx_flock.backends import fallbacks
from tfx_flock.backends import table as backends
from tfx_flock.backends.job import Job, JobState, NoQuota, Status
from tfx_flock.compat import filesystems
from tfx_flock.diagnosis import findings, probe, verdicts
from tfx_flock.diagnosis.findings import REPLICAS, Check, Diagnosis
from tfx_flock.errors import ConfigError, JobError
from tfx_flock.frameworks.tensorflow import imports
from tfx_flock.processes.children import sigterm_raises
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.storage.location import BRIEF_SECONDS, Location
from tfx_flock.storage.notes import Cause
from tfx_flock.storage.polling import Backoff

_OF_REPLICAS = ("image", "replica storage", "ports", "gpus", "all-reduce")
_PORT_SECONDS, _ENDING_SECONDS = 60.0, 180.0


def doctor(backend: BackendSettings, root: str | os.PathLike[str], *, timeout: float = 1200.0) -> Diagnosis:
    """Runs one job of two replicas, with the backend's image and machines, and checks what a step assumes of them.

    Args:
        backend: the settings that a Tuner or Trainer would get. Its fallbacks are checked for form, and not run.
        root: the pipeline root. A folder is made there, and deleted afterwards.
        timeout: the seconds after which the job is ended, including its wait for machines.

    Raises:
        ConfigError: the settings are wrong, and nothing was started.
    """
    if not isinstance(backend, BackendSettings):
        raise ConfigError(f"backend is a {type(backend).__name__}. It must be Vertex(...), Kubernetes(...) or Local().")
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ConfigError(f"timeout={timeout!r}: it must be a positive number of seconds.")
    if not os.fspath(root).strip():
        raise ConfigError("The root is empty. Give the pipeline's, such as gs://BUCKET/pipelines.")
    with sigterm_raises():
        return _Visit(backend, Location.of(os.fspath(root).strip(), BRIEF_SECONDS), timeout).run()


class _Visit:
    """One call of `doctor`."""

    def __init__(self, settings: BackendSettings, root: Location, timeout: float) -> None:
        self._folder, self._timeout = root / f"tfx-flock-doctor-{secrets.token_hex(4)}", timeout
        self._wait = min(_PORT_SECONDS, timeout / 10)
        env = {**imports.keras_environment(), **filesystems.plugin_environment([root.uri])}
        env[probe.WAIT_VARIABLE] = f"{self._wait:g}"
        self._job = Job(secrets.token_hex(12), "tfx-flock-doctor", probe.__name__, self._folder.uri, 2, env=env)
        fallbacks.check(settings, self._job)
        for index, choice in enumerate(fallbacks.choices(settings)):
            with fallbacks.naming(index):
                backends.connect(choice).check_reachable(root.uri)
        # With a fallback, a backend waits only briefly for quota. The service's own deadline is for a doctor that dies.
        itself: list[dict[str, object]] | None = [{}] if backends.connect(settings).capacity().is_remote else None
        self._settings = replace(settings, timeout=timeout + self._wait, fallbacks=itself, fallback_after=None)
        self._backend, self._kind = backends.connect(self._settings), type(settings).__name__.lower()
        self._checks: dict[str, Check] = {}
        self._name: str | None = None

    def run(self) -> Diagnosis:
        machines, here = self._backend.machines(self._job), findings.versions()
        try:
            fix = "Give this account that right under the root, or name another root."
            if self._add(findings.check_store("storage", self._folder / "doctor", fix)).outcome == "passed":
                self._announce(machines)
                self._examine(here)
        finally:
            with contextlib.suppress(OSError):
                self._folder.erase()
        hidden = [*findings.secrets_in(os.environ), *self._settings.env.values()]
        checks = (self._checks.get(name, Check(name, "skipped", "It was not reached.")) for name in findings.CHECKS)
        return Diagnosis(self._kind, machines, here, [findings.without(hidden, check) for check in checks])

    def _add(self, check: Check) -> Check:
        self._checks[check.name] = check
        return check

    def _announce(self, machines: dict[str, int]) -> None:
        listed = " and ".join(f"{count} x {name}" for name, count in machines.items())
        price = self._settings.hourly_cost(machines)
        money = "" if price is None else f", which costs at most {price * self._timeout / 3600:.2f}"
        _say(f"Starting one {self._kind} job of two replicas, on {listed}, for up to {self._timeout:g} s{money}.")

    def _examine(self, here: dict[str, str]) -> None:
        deadline = time.monotonic() + self._timeout
        with self._noting_refusals():
            status = self._run_job(deadline)
            if status.amendments and "rights" not in self._checks:  # A step would do the same.
                _say(f"The job {status}. It is submitted again with {status.amendments}.")
                self._backend = backends.connect(replace(self._settings, **status.amendments))  # type: ignore[arg-type]
                self._job = replace(self._job, key=secrets.token_hex(12))
                status = self._run_job(deadline)
            self._checks.setdefault("rights", Check("rights", "passed", "It can create, list, read and cancel a job."))
            self._conclude(status, here)

    @contextlib.contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            check = verdicts.refusal(error, self._kind)
            self._checks.setdefault(check.name, check)

    def _run_job(self, deadline: float) -> Status:
        self._name = None
        self._backend.find(self._job.key)  # An account that cannot see a job must not start one.
        try:
            self._name = self._backend.submit(self._job)
            _say(f"Submitted {self._name}. {self._backend.link(self._name) or ''}".strip())
            return self._follow(self._name, deadline)
        except NoQuota as error:
            return Status(JobState.FAILED, str(error), cause=Cause.WAITED_OUT)
        finally:
            self._end_job()

    def _follow(self, name: str, deadline: float) -> Status:
        told, looks = "", Backoff(self._folder, 5.0)
        while not (status := self._backend.status(name)).state.is_final and time.monotonic() < deadline:
            if str(status) != told:
                _say(f"The job is {(told := str(status))}.")
            if looks.take():
                if self._lacks_store() or self._reports("notice"):
                    break
                # A service can take a minute to fail a job, and as long as it took before to start a replica.
                if status.state is JobState.RUNNING and not status.is_short and self._worker_has_left():
                    deadline = min(deadline, time.monotonic() + 5 * self._wait)
            time.sleep(self._backend.poll_seconds)
        return status

    def _lacks_store(self) -> bool:
        """A replica that cannot use it checks nothing else."""
        return any(report.outcome == "failed" for report in self._reports("replica storage").values())

    def _worker_has_left(self) -> bool:
        return "worker-0.left" in self._folder.names()

    def _end_job(self) -> None:
        try:
            if name := self._name or self._backend.find(self._job.key):
                self._backend.cancel(name)
        except JobError as error:
            self._add(verdicts.refusal(error, self._kind))
            with contextlib.suppress(OSError):
                (self._folder / findings.DONE).write(b"done")
            name = self._name
        deadline = time.monotonic() + _ENDING_SECONDS
        while name and not self._backend.status(name).state.is_final:
            if time.monotonic() > deadline:
                _say(f"WARNING: the job {name} has not ended yet. The service will end it at its timeout.")
                return
            time.sleep(self._backend.poll_seconds)

    def _reports(self, check: str) -> dict[str, Check]:
        return {name: found for name in REPLICAS if (found := findings.report_of(self._folder, name, check).read())}

    def _conclude(self, status: Status, here: dict[str, str]) -> None:
        installed = {name: found for name in REPLICAS if (found := findings.versions_of(self._folder, name).read())}
        for name in (*_OF_REPLICAS, "notice"):
            if reports := self._reports(name):
                check = verdicts.combined(reports)
                if check.outcome != "passed" or len(reports) == len(REPLICAS) or name == "notice":
                    self._add(check)
        imported = self._checks.get("image")
        images = {name: verdicts.image(here, there.versions, imported) for name, there in installed.items()}
        if judged := {name: check for name, check in images.items() if check and check is not imported}:
            self._add(verdicts.combined(judged))
        if not self._lacks_store():  # The job was then ended without a wait for the other replica.
            for check in verdicts.start(list(installed), status, self._timeout):
                if check.outcome == "failed" or check.name not in self._checks:
                    self._add(check)
        if "notice" not in self._checks and self._worker_has_left():
            self._add(verdicts.notice(status, 5 * self._wait))
        if all(check.outcome != "failed" for check in self._checks.values()):
            for name in [name for name in findings.CHECKS if name not in self._checks][:1]:
                fix = "Read the job's logs. If it was pre-empted or only slow, run this again, with a longer timeout."
                self._add(Check(name, "failed", f"It had not finished, with the job {status}", fix))


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
