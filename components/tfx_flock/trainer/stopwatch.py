"""How long the chief has trained: inside `fit`, or inside a `run_fn` that never calls it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from tfx_flock.storage.notes import Duration, Note

_QUIET_SECONDS = 20.0


class Stopwatch:
    """The time that one process has trained."""

    def __init__(self, note: Note[Duration] | None) -> None:
        self._note, self._in_fits, self._next_write = note, 0.0, 0.0
        self._fits: list[None] = []
        self._since: float | None = None

    def begin(self) -> None:
        self._since = time.monotonic()

    @contextlib.contextmanager
    def in_fit(self) -> Iterator[None]:
        """Fits in several threads count once."""
        if not self._fits:
            self.begin()
        self._fits.append(None)
        try:
            yield
        finally:
            self._fits.pop()
            if not self._fits and (since := self._since):
                self._in_fits, self._since = self._in_fits + time.monotonic() - since, None

    def write_now_and_then(self) -> None:
        """With checkpoints, as a process that is killed has trained for nothing since its last."""
        if time.monotonic() >= self._next_write:
            self.write()

    def write(self) -> None:
        now, since = time.monotonic(), self._since
        self._next_write = now + _QUIET_SECONDS
        if self._note:
            with contextlib.suppress(OSError):
                self._note.write(Duration(self._in_fits + (0 if since is None else now - since)))
