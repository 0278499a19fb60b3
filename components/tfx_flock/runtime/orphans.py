"""Ends a job whose executor has gone for good, as when Kubeflow Pipelines kills a step's pod with no notice."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator

from tfx_flock.errors import ConfigError, JobError
from tfx_flock.storage import notes
from tfx_flock.storage.run import Run

VARIABLE = "TFX_FLOCK_ORPHAN_TIMEOUT"
_BEATS, _LOOKS = 10, 5
"""In each timeout."""


def timeout() -> float | None:
    """The seconds that this process's environment allows a job without its executor. None if there is no limit."""
    text = os.environ.get(VARIABLE, "").strip() or "0"
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) or None
    raise ConfigError(f"{VARIABLE}={text!r}: it must be a number of seconds, or 0 for no limit.")


@contextlib.contextmanager
def beating(run: Run, seconds: float | None) -> Iterator[None]:
    """The executor's side. It has a thread, as a call to the backend can take many minutes."""
    is_over = threading.Event()

    def beat(interval: float) -> None:
        while not is_over.is_set():
            with contextlib.suppress(OSError):
                run.within(0).executor_heartbeat.write(notes.Timed())
            is_over.wait(interval)

    if seconds:
        threading.Thread(target=beat, args=(seconds / _BEATS,), daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


class ExecutorWatch:
    """The chief's side. It compares no clocks, and an outage of the store starts its count again."""

    def __init__(self, run: Run, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._note, self._seconds, self._clock = run.within(0).executor_heartbeat, seconds, clock
        self._last_beat: notes.Timed | None = None
        self._heard_at = self._looked_at = clock()

    def check(self) -> None:
        """Raises JobError once the executor has been silent for too long."""
        if (now := self._clock()) - self._looked_at < self._seconds / _LOOKS:
            return
        self._looked_at = now
        try:
            beat = self._note.read()
        except OSError:
            self._heard_at = now
            return
        if beat != self._last_beat:
            self._last_beat, self._heard_at = beat, now
        elif now - self._heard_at >= self._seconds:
            raise JobError(
                f"The step's own process has given no sign of life for {self._seconds:g} s, so its job has ended. "
                f"A retry resumes from the checkpoints. To wait longer, raise {VARIABLE} in the step's environment."
            )
