"""One log file for each process, kept in the state directory."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from pathlib import Path

from tfx_flock.storage.location import Location

MAX_UPLOAD_BYTES = 8 * 2**20


def tail(log: Location, characters: int = 2000) -> str:
    try:
        return log.read()[-characters:].decode(errors="replace").strip()
    except FileNotFoundError:
        return ""


class Logs:
    """On a cluster the files are written locally, echoed for the service's own log, and uploaded whole."""

    def __init__(self, target: Location, scratch: Path, is_remote: bool) -> None:
        self._target = target
        self._echoes = is_remote
        self._is_direct = target.is_local and not is_remote
        self._folder = Path(target.uri) if self._is_direct else scratch / "logs"
        self._echoed: dict[str, int] = {}
        self._uploaded: dict[str, int] = {}
        self._next_upload = 0.0
        self._folder.mkdir(parents=True, exist_ok=True)

    def path(self, name: str) -> str:
        file = self._folder / f"{name}.log"
        if not self._is_direct and file.name not in self._echoed:
            earlier = b""
            with contextlib.suppress(FileNotFoundError):  # It exists if this replica was restarted.
                earlier = (self._target / file.name).read()
            file.write_bytes(earlier)
            self._echoed[file.name] = self._uploaded[file.name] = len(earlier)
        return str(file)

    def add_line(self, name: str, line: str) -> None:
        with open(self.path(name), "a") as file:
            file.write(f"[tfx-flock] {line}\n")

    def sync(self, *, final: bool = False) -> None:
        is_due = final or time.monotonic() >= self._next_upload
        if is_due:
            self._next_upload = time.monotonic() + 20 * self._target.poll_seconds
        for name, offset in self._echoed.items():
            size = os.path.getsize(self._folder / name)
            if self._echoes and size > offset:
                fresh = self._read(name, offset, size)
                fresh = fresh if final else fresh[: fresh.rfind(b"\n") + 1]
                self._echoed[name] += len(fresh)
                prefix = name.removesuffix(".log")
                sys.stdout.writelines(f"[{prefix}] {line}\n" for line in fresh.decode(errors="replace").splitlines())
                sys.stdout.flush()
            if is_due and size > self._uploaded[name]:
                with contextlib.suppress(OSError):  # A log is not worth the job.
                    (self._target / name).write(self._read(name, max(0, size - MAX_UPLOAD_BYTES), size))
                    self._uploaded[name] = size

    def _read(self, name: str, start: int, stop: int) -> bytes:
        with open(self._folder / name, "rb") as file:
            file.seek(start)
            return file.read(stop - start)
