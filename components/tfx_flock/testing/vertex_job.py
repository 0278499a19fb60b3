"""Runs one emulated CustomJob, by Vertex AI's rules for starting, restarting and ending."""

from __future__ import annotations

import datetime
import json
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

from google.cloud import aiplatform_v1

from tfx_flock.backends.job import GPUS_VARIABLE
from tfx_flock.cluster import REDUCTION_VARIABLE, ROLES
from tfx_flock.processes.resources import Ports
from tfx_flock.testing import containers
from tfx_flock.testing.host_names import OPEN_PORT, HostNames

Replica = tuple[int, int]
"""A pool, and an index in it."""

_STATES = aiplatform_v1.JobState
_CRASHES = {6, 11, 134, 139}
_LIMITS = {"crash": 3, "retry": 3, "stockout": 6, "replica": 5}
_DEFAULT_TIMEOUT = 7 * 24 * 3600
_GRACE_SECONDS = 5
_PREEMPTED, _INTERNAL_ERROR = "STOCKOUT: the Spot machines were pre-empted.", "Internal error occurred."
_NO_MACHINES = "Resources are insufficient in this region. Please try a different region."
_CODES = {"": 0, _PREEMPTED: 8, _NO_MACHINES: 8, _INTERNAL_ERROR: 13}
_WITHOUT_GPUS = {GPUS_VARIABLE: "0", REDUCTION_VARIABLE: ""}


class EmulatedJob:
    """One CustomJob and its replicas."""

    def __init__(
        self,
        job: aiplatform_v1.CustomJob,
        runtime: containers.Runtime,
        logs: Path,
        delays: Mapping[int, float],
        require_gpus: bool,
        shortage: Callable[[], str | None],
    ) -> None:
        self._shortage = shortage
        self.job, self.logs = job, logs
        self.created = time.monotonic()
        self._runtime, self._delays = runtime, dict(delays)
        self._pools = list(job.job_spec.worker_pool_specs)
        self._ports = Ports()
        self._names = HostNames(self._ports, has_peers=len(self._pools) > 1)
        self._waived = {} if require_gpus else _WITHOUT_GPUS
        self._addresses = {
            number: [self._names.add() for _ in range(pool.replica_count)]
            for number, pool in enumerate(self._pools)
            if pool
        }
        self._running: dict[Replica, containers.Container] = {}
        self._due: dict[Replica, float] = {}
        self._restarts: Counter[object] = Counter()
        self._orders: list[str | Replica] = []
        self.thread = threading.Thread(target=self._run, daemon=True)

    @property
    def has_ended(self) -> bool:
        return self.job.state in (_STATES.JOB_STATE_SUCCEEDED, _STATES.JOB_STATE_FAILED, _STATES.JOB_STATE_CANCELLED)

    def order(self, what: str | Replica) -> None:
        """`cancel`, `stockout`, or a replica to take down for maintenance."""
        self._orders.append(what)

    def _run(self) -> None:
        state, message = _STATES.JOB_STATE_FAILED, "Internal error in the emulator."
        try:
            self._schedule_all()
            while not (ending := self._step()):
                time.sleep(0.02)
            state, message = ending
        except OSError as error:
            message = f"A replica could not be started: {error}"
        finally:
            self._stop_all(_GRACE_SECONDS)
            self._ports.close()
            self.job.error = {"code": _CODES.get(message, 3), "message": message}
            self.job.end_time = datetime.datetime.now(datetime.timezone.utc)
            self.job.state = state

    def _step(self) -> tuple[aiplatform_v1.JobState, str] | None:
        scheduling = self.job.job_spec.scheduling
        timeout = scheduling.timeout.total_seconds() if scheduling.timeout else _DEFAULT_TIMEOUT
        if time.monotonic() - self.created > timeout:
            return _STATES.JOB_STATE_CANCELLED, "The job ran past its scheduling.timeout."
        if stray := self._names.stray_connection():
            return (
                _STATES.JOB_STATE_FAILED,
                f"A replica connected to {stray}. Vertex exposes no such port at that name.",
            )
        while self._orders:
            order = self._orders.pop(0)
            if order == "cancel":
                self.job.state = _STATES.JOB_STATE_CANCELLING
                return _STATES.JOB_STATE_CANCELLED, "CANCELED"
            if order == "stockout":
                return self._restart_job("stockout", _PREEMPTED)
            if isinstance(order, tuple) and order in self._running:
                return self._take_down(order)
        if not self._running and (shortage := self._shortage()):
            return None if shortage == "queue" else (_STATES.JOB_STATE_FAILED, _NO_MACHINES)
        for replica in [replica for replica, due in self._due.items() if due <= time.monotonic()]:
            self._start(replica)
        for replica, container in list(self._running.items()):
            if (code := container.exit_code()) is not None:
                self._running.pop(replica).remove()
                return self._on_exit(replica, code)
        return None

    def _on_exit(self, replica: Replica, code: int) -> tuple[aiplatform_v1.JobState, str] | None:
        if code == 0:
            return (_STATES.JOB_STATE_SUCCEEDED, "") if replica == (0, 0) else None
        message = f"The replica workerpool{replica[0]}-{replica[1]} exited with a non-zero status of {code}."
        if code in _CRASHES:
            return self._restart_job("crash", message)
        return _STATES.JOB_STATE_FAILED, message  # No other status is documented as retried, not even a signal's.

    def _take_down(self, replica: Replica) -> tuple[aiplatform_v1.JobState, str] | None:
        self._running.pop(replica).remove()
        self._restarts[replica] += 1
        scheduling = self.job.job_spec.scheduling
        if self._restarts[replica] > _LIMITS["replica"] or (
            scheduling.restart_job_on_worker_restart and not scheduling.disable_retries
        ):
            return self._restart_job("retry", _INTERNAL_ERROR)
        self._due[replica] = time.monotonic()
        return None

    def _restart_job(self, cause: str, message: str) -> tuple[aiplatform_v1.JobState, str] | None:
        self._restarts[cause] += 1
        if self._restarts[cause] > _LIMITS[cause]:
            return _STATES.JOB_STATE_FAILED, message
        self._stop_all(0)
        self._schedule_all()
        return None

    def _schedule_all(self) -> None:
        # A pool with no command, such as a Reduction Server's, would run its image's, which is not here.
        pools = [number for number in self._addresses if self._pools[number].container_spec.command]
        replicas = [(number, index) for number in pools for index in range(len(self._addresses[number]))]
        random.shuffle(replicas)
        self._due = {replica: time.monotonic() + self._delays.get(replica[0], 0) for replica in replicas}
        self._restarts -= Counter({replica: self._restarts[replica] for replica in replicas})

    def _stop_all(self, grace: float) -> None:
        for container in self._running.values():
            if grace:
                container.terminate()
            else:
                container.kill()
        while self._running:
            self._running.popitem()[1].remove(grace)

    def _start(self, replica: Replica) -> None:
        del self._due[replica]
        spec = self._pools[replica[0]].container_spec
        variables = {**containers.resolve((entry.name, entry.value) for entry in spec.env), **self._variables(replica)}
        log = self.logs / f"workerpool{replica[0]}-{replica[1]}.log"
        self._running[replica] = self._runtime.start([*spec.command, *spec.args], variables | self._waived, log)
        if not self._due and self.job.state == _STATES.JOB_STATE_PENDING:
            self.job.state = _STATES.JOB_STATE_RUNNING

    def _variables(self, replica: Replica) -> dict[str, str]:
        pool, index = replica
        _, project, *_, number = self.job.name.split("/")
        variables = {"CLOUD_ML_PROJECT_ID": project, "CLOUD_ML_JOB_ID": number}
        if base := self.job.job_spec.base_output_directory.output_uri_prefix.rstrip("/"):
            folders = {"MODEL": "model", "CHECKPOINT": "checkpoints", "TENSORBOARD_LOG": "logs"}
            variables |= {f"AIP_{name}_DIR": f"{base}/{folder}/" for name, folder in folders.items()}

        def spec(cluster: dict[str, list[str]], role: str) -> str:
            extras = {"environment": "cloud", "job": json.dumps({"python_module": ""}), "open_ports": [OPEN_PORT]}
            return json.dumps({"cluster": cluster, "task": {"type": role, "index": index}, **extras})

        if list(self._addresses) == [0]:
            return {**variables, "CLUSTER_SPEC": spec({"chief": self._addresses[0]}, "chief")}
        by_pool = {f"workerpool{number}": hosts for number, hosts in self._addresses.items()}
        by_role: dict[str, list[str]] = {
            ROLES[n]: hosts for n, hosts in self._addresses.items() if ROLES[n] != "evaluator"
        }
        return {
            **variables,
            "CLUSTER_SPEC": spec(by_pool, f"workerpool{pool}"),
            "TF_CONFIG": spec(by_role, ROLES[pool]),
        }
