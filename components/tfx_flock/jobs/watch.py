"""Follows a job to its end."""

from __future__ import annotations

import time
from collections.abc import Callable

from tfx_flock.errors import JobError
from tfx_flock.jobs.job import Backend, State, Status


def watch(
    backend: Backend,
    name: str,
    timeout: float,
    say: Callable[[str], None],
    on_tick: Callable[[], None] = lambda: None,
) -> Status:
    """Returns the job's final status, saying each change on the way.

    Raises:
        JobError: the job was still going after `timeout` seconds. The caller cancels it.
    """
    deadline = time.monotonic() + timeout
    next_poll = 0.0
    status: Status | None = None
    while True:
        if time.monotonic() >= next_poll:
            previous, status = status, backend.status(name)
            next_poll = time.monotonic() + backend.poll_seconds
            if status.state.is_final:
                return status
            if status != previous:
                say(f"job {status}")
        if time.monotonic() >= deadline:
            raise JobError(
                f"The job {name} was still {status or State.PENDING.value} after {timeout:g} s, "
                "and was cancelled. Raise the backend's `timeout` to allow more."
            )
        on_tick()
        time.sleep(min(backend.poll_seconds, 0.2))
