"""The local backend: one host process for each job, which forks the replicas."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tfx_flock import jsonable
from tfx_flock.backends.job import Capacity, Job, JobState, Status
from tfx_flock.backends.local.settings import Local
from tfx_flock.cluster import VARIABLES
from tfx_flock.processes.children import describe_exit
from tfx_flock.storage.notes import Cause

MAX_WORKERS = 256
_GRACE_SECONDS = 10


@dataclasses.dataclass
class _Host:
    """The top process of one local job."""

    process: subprocess.Popen[bytes]
    folder: Path
    final: Status | None = None


class LocalBackend:
    """The backend that runs a job on this machine.

    Its jobs end with the thread that submitted them, so no other process can find one.
    """

    poll_seconds = 0.05

    def __init__(self, settings: Local) -> None:
        self._settings = settings
        self._hosts: dict[str, _Host] = {}

    def capacity(self) -> Capacity:
        return Capacity(False, MAX_WORKERS, MAX_WORKERS, is_in_process=self._settings.in_process)

    def render(self, job: Job) -> dict[str, object]:
        return {**dataclasses.asdict(job), "env": {**self._settings.env, **job.env}}

    def machines(self, job: Job) -> dict[str, int]:
        return {"local": 1}

    def check_reachable(self, uri: str) -> None:
        """Replicas see all that this process does."""

    def link(self, name: str) -> None:
        return None

    def submit(self, job: Job) -> str:
        if name := self.find(job.key):
            return name
        folder = Path(tempfile.mkdtemp(prefix="tfx-flock-"))
        env = {name: value for name, value in os.environ.items() if name not in VARIABLES}
        # Replicas must be able to import whatever this process can.
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        env |= {"TMPDIR": str(folder), "PYTHONUNBUFFERED": "1", **self._settings.env, **job.env}
        (folder / "job.json").write_bytes(jsonable.encode(dataclasses.replace(job, env={})))
        with open(folder / "output.log", "ab") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "tfx_flock.backends.local.host", str(folder), str(os.getpid())],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._hosts[_name(job.key)] = _Host(process, folder)
        return _name(job.key)

    def find(self, key: str) -> str | None:
        return _name(key) if _name(key) in self._hosts else None

    def status(self, name: str) -> Status:
        host = self._hosts[name]
        if host.final is None:
            code = host.process.poll()
            if code is None:
                return Status(JobState.RUNNING)
            self._close(host, _failure(host, code) if code else Status(JobState.SUCCEEDED))
        return host.final or Status(JobState.RUNNING)

    def cancel(self, name: str) -> None:
        if self.status(name).state.is_final:
            return
        host = self._hosts[name]
        host.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            host.process.wait(_GRACE_SECONDS)
        self._close(host, Status(JobState.CANCELLED))

    @staticmethod
    def _close(host: _Host, status: Status) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(host.process.pid, signal.SIGKILL)
        host.process.wait(_GRACE_SECONDS)
        shutil.rmtree(host.folder, ignore_errors=True)
        host.final = status


def _name(key: str) -> str:
    return f"local-{key}"


def _failure(host: _Host, code: int) -> Status:
    with contextlib.suppress(FileNotFoundError):
        reason = (host.folder / "reason.txt").read_text()
        found = re.match(r"replica \S+ exited with status (\d+)", reason)
        return Status(JobState.FAILED, reason, exit_code=int(found[1]) if found else None)
    output = ""
    with contextlib.suppress(FileNotFoundError):
        output = (host.folder / "output.log").read_text(errors="replace")[-3000:]
    cause = Cause.INTERRUPTED if code == -signal.SIGKILL else Cause.PERMANENT
    return Status(JobState.FAILED, f"the job's host process {describe_exit(code)}\n{output}".rstrip(), cause=cause)
