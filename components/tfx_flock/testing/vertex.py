"""A Vertex AI JobService on loopback, which really runs each replica's command."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import re
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from google.cloud import aiplatform_v1 as api
from google.protobuf import empty_pb2

from tfx_flock.backends.vertex.backend import EMULATOR_VARIABLE
from tfx_flock.processes.children import update_environment
from tfx_flock.testing import containers, vertex_rules
from tfx_flock.testing.vertex_job import EmulatedJob

_METHODS = {
    "create": ("CreateCustomJob", api.CreateCustomJobRequest, api.CustomJob.serialize),
    "get": ("GetCustomJob", api.GetCustomJobRequest, api.CustomJob.serialize),
    "list": ("ListCustomJobs", api.ListCustomJobsRequest, api.ListCustomJobsResponse.serialize),
    "cancel": ("CancelCustomJob", api.CancelCustomJobRequest, empty_pb2.Empty.SerializeToString),
}
_CODES = grpc.StatusCode
_SHORTAGES = ("stockout", "queue", "quota", None)


class VertexEmulator:
    """A local stand-in for Vertex AI's job service.

    Inside its `with` block, the Vertex backend of this process and its children talks to it.

    Replicas are local processes. Images and machine types are checked for form and otherwise ignored.
    Leaving the block ends every job.

    Args:
        port: the loopback port, or 0 for a free one.
        page_size: the most jobs in one page of a listing.
        list_lag: seconds before a new job shows in listings.
        require_gpus: whether a replica that asks for GPUs must find some on this machine, or may use its CPU.

    Attributes:
        host: `host:port`, the value of TFX_FLOCK_VERTEX_EMULATOR_HOST.
    """

    def __init__(
        self, *, port: int = 0, page_size: int = 100, list_lag: float = 0.0, require_gpus: bool = False
    ) -> None:
        self.host = f"127.0.0.1:{port}"
        self._page_size, self._list_lag, self._require_gpus = page_size, list_lag, require_gpus
        self._jobs: dict[str, EmulatedJob] = {}
        self._faults: dict[str, list[tuple[grpc.StatusCode, bool]]] = defaultdict(list)
        self._delays: dict[int, float] = {}
        self._shortages: dict[str, str | None] = {}
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> VertexEmulator:
        handlers = {
            rpc: grpc.unary_unary_rpc_method_handler(self._handler(method), request.deserialize, serialize)
            for method, (rpc, request, serialize) in _METHODS.items()
        }
        service = grpc.method_handlers_generic_handler("google.cloud.aiplatform.v1.JobService", handlers)
        server = grpc.server(ThreadPoolExecutor(4), [service], options=[("grpc.so_reuseport", 0)])
        self.host = f"127.0.0.1:{server.add_insecure_port(self.host)}"
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="vertex-emulator-")))
        self._runtime = self._cleanup.enter_context(contextlib.closing(containers.Runtime()))
        self._cleanup.callback(self._end_jobs)
        self._cleanup.callback(lambda: server.stop(0).wait(30))
        self._cleanup.callback(update_environment, {EMULATOR_VARIABLE: os.environ.get(EMULATOR_VARIABLE)})
        server.start()
        os.environ[EMULATOR_VARIABLE] = self.host
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def jobs(self) -> list[api.CustomJob]:
        """A copy of each CustomJob as it stands, oldest first."""
        return [_copy(emulated.job) for emulated in list(self._jobs.values())]

    def logs(self, name: str) -> dict[str, str]:
        """The output of each replica of a job."""
        return {log.stem: log.read_text(errors="replace") for log in sorted(self._jobs[name].logs.iterdir())}

    def inject_error(self, method: str, code: str, *, times: int = 1, after_effect: bool = False) -> None:
        """Fails the next calls of `create`, `get`, `list` or `cancel` with a gRPC code, such as "UNAVAILABLE".

        With `after_effect`, the call is carried out and only its reply is lost.
        """
        if method not in _METHODS or code not in _CODES.__members__:
            raise ValueError(
                f"inject_error({method!r}, {code!r}): give one of {list(_METHODS)}, and a gRPC code's name."
            )
        self._faults[method] += [(_CODES[code], after_effect)] * times

    def delay_start(self, pool: int, seconds: float) -> None:
        """In jobs created from now on, this pool's replicas start late."""
        self._delays[pool] = seconds

    def run_short(self, of: str, how: str | None = "stockout") -> None:
        """Leaves no machines of a region, a machine type or a strategy, such as "spot". Jobs that run go on.

        With "stockout" a job then fails, with "queue" it waits, and with "quota" it is refused. None ends the shortage.
        """
        if how not in _SHORTAGES:
            raise ValueError(f"run_short({of!r}, {how!r}): give one of {_SHORTAGES}.")
        self._shortages[of] = how

    def preempt(self, name: str, replica: tuple[int, int] | None = None) -> None:
        """Kills and restarts a whole job, as Spot pre-emption does, or one `(pool, index)`, as maintenance does.

        The seventh pre-emption fails the job.
        """
        self._jobs[name].order(replica or "stockout")

    def _handler(self, method: str) -> Callable[[object, grpc.ServicerContext], object]:
        def handle(request: object, context: grpc.ServicerContext) -> object:
            with self._lock:
                code, after_effect = self._faults[method].pop(0) if self._faults[method] else (None, True)
                reply = getattr(self, f"_{method}")(request, context) if after_effect else None
            if code:
                context.abort(code, "An error injected into the emulator.")
            return reply

        return handle

    def _create(self, request: api.CreateCustomJobRequest, context: grpc.ServicerContext) -> api.CustomJob:
        if problems := list(vertex_rules.violations(request.custom_job, _region(request.parent, context))):
            context.abort(_CODES.INVALID_ARGUMENT, " ".join(problems))
        shortage = functools.partial(self._shortage, _region(request.parent, context), _copy(request.custom_job))
        if shortage() == "quota":
            context.abort(_CODES.RESOURCE_EXHAUSTED, "The following quota metrics exceed quota limits: training CPUs.")
        job, number = request.custom_job, str(len(self._jobs) + 1)
        job.name, job.state = f"{request.parent}/customJobs/{number}", api.JobState.JOB_STATE_PENDING
        job.create_time = datetime.datetime.now(datetime.timezone.utc)
        (self._folder / number).mkdir()
        reply = _copy(job)
        self._jobs[job.name] = EmulatedJob(
            job, self._runtime, self._folder / number, self._delays, self._require_gpus, shortage
        )
        self._jobs[job.name].thread.start()
        return reply

    def _shortage(self, region: str, job: api.CustomJob) -> str | None:
        strategy = job.job_spec.scheduling.strategy
        needs = [region, strategy.name.lower() if strategy else "standard"]
        needs += [pool.machine_spec.machine_type for pool in job.job_spec.worker_pool_specs]
        return next(filter(None, map(self._shortages.get, needs)), None)

    def _get(self, request: api.GetCustomJobRequest, context: grpc.ServicerContext) -> api.CustomJob:
        return _copy(self._find(request.name, context).job)

    def _list(self, request: api.ListCustomJobsRequest, context: grpc.ServicerContext) -> api.ListCustomJobsResponse:
        _region(request.parent, context)
        try:
            matches, start = vertex_rules.compile_filter(request.filter), int(request.page_token or 0)
        except ValueError as error:
            context.abort(_CODES.INVALID_ARGUMENT, str(error))
        listed = [e.job for e in self._jobs.values() if time.monotonic() - e.created >= self._list_lag]
        found = [_copy(job) for job in reversed(listed) if job.name.startswith(f"{request.parent}/") and matches(job)]
        stop = start + min(request.page_size or self._page_size, self._page_size)
        return api.ListCustomJobsResponse(
            custom_jobs=found[start:stop], next_page_token=str(stop) if stop < len(found) else ""
        )

    def _cancel(self, request: api.CancelCustomJobRequest, context: grpc.ServicerContext) -> empty_pb2.Empty:
        emulated = self._find(request.name, context)
        if emulated.has_ended:
            context.abort(_CODES.FAILED_PRECONDITION, f"{request.name} is {emulated.job.state.name}.")
        emulated.order("cancel")
        return empty_pb2.Empty()

    def _find(self, name: str, context: grpc.ServicerContext) -> EmulatedJob:
        if name not in self._jobs:
            context.abort(_CODES.NOT_FOUND, f"There is no CustomJob {name}.")
        return self._jobs[name]

    def _end_jobs(self) -> None:
        for emulated in self._jobs.values():
            emulated.order("cancel")
        for emulated in self._jobs.values():
            emulated.thread.join(120)


def _region(parent: str, context: grpc.ServicerContext) -> str:
    match = re.fullmatch(r"projects/[^/]+/locations/([^/]+)", parent)
    return match[1] if match else str(context.abort(_CODES.INVALID_ARGUMENT, f"Invalid parent {parent!r}."))


def _copy(job: api.CustomJob) -> api.CustomJob:
    return api.CustomJob.deserialize(api.CustomJob.serialize(job))
