"""What a CustomJob's state and error tell."""

from __future__ import annotations

import re
from dataclasses import replace

from google.cloud import aiplatform_v1
from google.rpc import code_pb2

from tfx_flock.backends.job import JobState, Status
from tfx_flock.storage.notes import Cause

_FLEX_START = aiplatform_v1.Scheduling.Strategy.FLEX_START
_STATES = {
    "RUNNING": Status(JobState.RUNNING),
    "UPDATING": Status(JobState.RUNNING, "updating"),
    "CANCELLING": Status(JobState.RUNNING, "cancelling"),
    "SUCCEEDED": Status(JobState.SUCCEEDED),
    "CANCELLED": Status(JobState.CANCELLED),
    "FAILED": Status(JobState.FAILED),
    "EXPIRED": Status(JobState.FAILED, "expired", cause=Cause.WAITED_OUT),
    "PARTIALLY_SUCCEEDED": Status(JobState.FAILED, "only partly succeeded"),
    "PENDING": Status(JobState.PENDING),
}
_EXIT = re.compile(r"exited with a non-zero status of (\d+)")
_STOCKOUT = re.compile(r"stockout|resources are insufficient|insufficient resources|pre-?empt", re.IGNORECASE)
_CRASHES = (6, 11)
"""The service may give the number of SIGABRT or SIGSEGV without adding 128."""
_PERMANENT_CODES = (code_pb2.INVALID_ARGUMENT, code_pb2.NOT_FOUND, code_pb2.PERMISSION_DENIED)


def status_of(job: aiplatform_v1.CustomJob) -> Status:
    name = getattr(job.state, "name", f"state {job.state}").removeprefix("JOB_STATE_")
    # Queued, paused, and any state that the service adds later, may all still run.
    status = _STATES.get(name, Status(JobState.PENDING, name.lower()))
    # Flex-start waits for capacity in the same state in which other jobs set their machines up.
    is_queued = name in ("QUEUED", "PAUSED") or (name == "PENDING" and job.job_spec.scheduling.strategy == _FLEX_START)
    exit_code = int(found[1]) if (found := _EXIT.search(job.error.message)) else None
    return replace(
        status,
        reason=": ".join(filter(None, [status.reason, job.error.message])),
        is_queued=is_queued,
        cause=_cause(job, exit_code) if name == "FAILED" else status.cause,
        exit_code=exit_code,
        ended_at=job.end_time.timestamp() if job.end_time else None,
    )


def _cause(job: aiplatform_v1.CustomJob, exit_code: int | None) -> Cause:
    """The exit code comes first, as the message then goes on with the replica's own output."""
    if exit_code is not None:
        return Cause.INTERRUPTED if exit_code > 128 or exit_code in _CRASHES else Cause.PERMANENT
    if job.error.code == code_pb2.RESOURCE_EXHAUSTED or _STOCKOUT.search(job.error.message):
        return Cause.STOCKOUT
    return Cause.PERMANENT if job.error.code in _PERMANENT_CODES else Cause.INTERRUPTED
