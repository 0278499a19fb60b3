"""Moves finished files to the state directory, in order, while training goes on."""

from __future__ import annotations

import contextlib
import logging
import os
import stat
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from tfx_flock.processes import activity
from tfx_flock.storage.location import Location

_MAX_WAITING = 2


class Uploads:
    """A file is there when `send` returns if the state is on this machine's disk, or if the user saves at any cost.

    A checkpoint holds rows of the user's data, so on a disk it gets the permissions of the folder `output`.
    """

    def __init__(self, is_nearby: bool, interval: float, output: str) -> None:
        self._output = output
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
                with contextlib.suppress(OSError):  # A bucket has none, mounted or not.
                    _copy_permissions(self._output, file, target)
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


def _copy_permissions(output: str, file: Path, target: Location) -> None:
    if target.is_local:
        mode = stat.S_IMODE(os.stat(output).st_mode) | stat.S_IRWXU
        os.makedirs(target.parent.uri, mode, exist_ok=True)
        os.chmod(target.parent.uri, mode)
        file.chmod(mode & 0o666)
