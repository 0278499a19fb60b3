"""One log file for each process, kept in the state directory."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from pathlib import Path

from tfx_flock.storage.location import BRIEF_SECONDS, Location

MAX_UPLOAD_BYTES = 8 * 2**20
_LAST_UPLOAD_SECONDS = 3.0
END_MARK = "[tfx-flock] The trial has ended."
TRIAL_MARK = re.compile(r"\[tfx-flock\] Trial (\S+) begins, attempt \d+\.$")


def trial_mark(trial: str, attempt: int) -> str:
    return f"[tfx-flock] Trial {trial} begins, attempt {attempt}."


def tail(log: Location, characters: int = 2000) -> str:
    """Empty if it cannot be read, as it only adds to a story."""
    try:
        return log.within(0).tail(characters).decode(errors="replace").strip()
    except OSError:
        return ""


class Logs:
    """The logs of one replica's processes.

    On a cluster the files are written locally, echoed for the service's own log, and uploaded whole.
    """

    def __init__(self, target: Location, scratch: Path, is_remote: bool) -> None:
        self._target = target
        self._seconds = 2.0 if target.is_nearby else 20.0
        self._echoes = is_remote
        self._is_direct = target.is_nearby and not is_remote
        self._folder = Path(target.uri) if self._is_direct else scratch / "logs"
        self._echoed: dict[str, int] = {}
        self._uploaded: dict[str, int] = {}
        self._next_upload = 0.0
        self._folder.mkdir(parents=True, exist_ok=True)

    def path(self, name: str) -> str:
        file = self._folder / f"{name}.log"
        if not self._is_direct and file.name not in self._echoed:
            earlier = b""
            with contextlib.suppress(OSError):  # It exists if this replica was restarted.
                earlier = (self._target / file.name).within(BRIEF_SECONDS).read()
            file.write_bytes(earlier)
            self._echoed[file.name] = self._uploaded[file.name] = len(earlier)
        return str(file)

    def add_line(self, name: str, line: str) -> None:
        with contextlib.suppress(OSError), open(self.path(name), "a") as file:
            file.write(f"[tfx-flock] {line}\n")

    def sync(self, *, final: bool = False) -> None:
        is_due = final or time.monotonic() >= self._next_upload
        if is_due:
            self._next_upload = time.monotonic() + self._seconds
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
                try:
                    target = (self._target / name).within(_LAST_UPLOAD_SECONDS if final else 0)
                    target.write(self._read(name, max(0, size - MAX_UPLOAD_BYTES), size))
                    self._uploaded[name] = size
                except OSError:  # A log is not worth the job, and the next would fail too.
                    is_due = False

    def _read(self, name: str, start: int, stop: int) -> bytes:
        with open(self._folder / name, "rb") as file:
            file.seek(start)
            return file.read(stop - start)
