"""Moves finished files to the state directory, in order, while training goes on."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from tfx_flock.processes import activity
from tfx_flock.storage.location import Location

_MAX_WAITING = 2


class Uploads:
    """A file is there when `send` returns if the state is on this machine's disk, or if the user saves at any cost."""

    def __init__(self, is_nearby: bool, interval: float) -> None:
        self._is_nearby, self._waits = is_nearby, is_nearby or not interval
        self._thread = ThreadPoolExecutor(1, "upload")
        self._lock = threading.Lock()
        self._futures: list[Future[None]] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._futures) and not self._futures[-1].done()

    def send(
        self,
        file: Path,
        target: Location,
        then: Callable[[], None] = lambda: None,
        first: Callable[[], None] = lambda: None,
    ) -> None:
        """Takes `file` away. Calls `first` before it is sent, and `then` once it has arrived."""

        def upload() -> None:
            try:
                first()
                target.take(file, durable=not self._is_nearby)
            finally:
                file.unlink(missing_ok=True)
            then()

        self.later(upload)

    def later(self, task: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                task()
            except OSError as error:
                logging.getLogger(__name__).warning("A checkpoint was not stored, and training goes on: %s", error)

        with activity.resting(), self._lock:
            wait(self._futures[:-_MAX_WAITING])  # Or a slow store would fill the disk.
            self._futures = [*self._futures[-_MAX_WAITING:], self._thread.submit(attempt)]
        if self._waits:
            self.finish()

    def finish(self) -> None:
        with activity.resting():
            for future in self._futures:
                future.result()
