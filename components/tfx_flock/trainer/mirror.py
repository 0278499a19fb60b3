"""Keeps a copy of a folder that training writes to: a staged output, or the logs that Vertex TensorBoard watches."""

from __future__ import annotations

import contextlib
import logging
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from tfx_flock.runtime import staging
from tfx_flock.storage.location import BRIEF_SECONDS, OUTAGE_SECONDS, Location

_INTERVAL_SECONDS = 60


class Mirror:
    """A one-way copy of a folder."""

    def __init__(self, source: str, target: str) -> None:
        self._source, self._target = Location.of(source), Location.of(target)
        self._copied: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def take_over(self) -> None:
        """Brings back what an earlier generation has copied, unless it is still here. The source must be a path."""
        names = (entry.name for entry in self._target.walk() if not entry.is_folder)
        places = {name: staging.place_for(self._target, name, Path(self._source.uri)) for name in names}
        missing = {name: place for name, place in places.items() if not place.exists()}
        staging.fetch_all({self._target / name: place for name, place in missing.items()})
        self._copied = {name: stamp for name, stamp in self._stamps(self._source).items() if name in missing}

    def copy(self, patience: float = OUTAGE_SECONDS) -> None:
        """Copies what has changed, and deletes its own copies of what has gone."""
        source, target = self._source.within(patience), self._target.within(patience)
        with self._lock:
            stamps = self._stamps(source)
            # The oldest first, as an index is written after the files that it names.
            for name in sorted(stamps, key=stamps.__getitem__):
                if stamps[name] != self._copied.get(name):
                    with contextlib.suppress(FileNotFoundError):
                        _copy(source / name, target / name)
                        self._copied[name] = stamps[name]
            for name in self._copied.keys() - stamps.keys():
                (target / name).delete()
                del self._copied[name]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Copies every minute, and at the end. No failure to do so is worth the training."""
        stop = threading.Event()

        def try_to_copy(patience: float) -> None:
            try:
                self.copy(patience)
            except OSError as error:
                logging.getLogger(__name__).warning("Could not copy logs to %s: %s", self._target, error)

        def keep_copying() -> None:
            while not stop.wait(_INTERVAL_SECONDS):
                try_to_copy(0)

        threading.Thread(target=keep_copying, daemon=True).start()
        try:
            yield
        finally:
            stop.set()
            try_to_copy(BRIEF_SECONDS)

    @staticmethod
    def _stamps(source: Location) -> dict[str, tuple[int, int]]:
        stamps: dict[str, tuple[int, int]] = {}
        for entry in (entry for entry in source.walk() if not entry.is_folder):
            with contextlib.suppress(FileNotFoundError):
                file = source / entry.name
                if not file.is_local:
                    stamps[entry.name] = 0, file.size() if entry.size is None else entry.size
                elif os.path.isfile(file.uri):
                    stamps[entry.name] = (found := os.stat(file.uri)).st_mtime_ns, found.st_size
        return stamps


def _copy(source: Location, target: Location) -> None:
    """By way of a file that holds still, as training may be writing to this one."""
    with tempfile.NamedTemporaryFile() as still:
        source.download(Path(still.name))
        target.upload(Path(still.name))
