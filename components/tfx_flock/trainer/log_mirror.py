"""Copies TensorBoard logs to the directory that Vertex TensorBoard watches, while training runs."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator

from tfx_flock.storage.location import Location

_INTERVAL_SECONDS = 60


@contextlib.contextmanager
def mirrored(source: str, target: str | None) -> Iterator[None]:
    if not target:
        yield
        return
    origin, destination = Location.of(source), Location.of(target)
    sizes: dict[Location, int] = {}
    stop = threading.Event()

    def copy() -> None:
        try:
            for file in origin.files():
                if (size := file.size()) != sizes.get(file):
                    (destination / file.uri.removeprefix(f"{origin}/")).write(file.read())
                    sizes[file] = size
        except OSError as error:
            logging.getLogger(__name__).warning("Could not copy logs to %s: %s", destination, error)

    def keep_copying() -> None:
        while not stop.wait(_INTERVAL_SECONDS):
            copy()

    thread = threading.Thread(target=keep_copying, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_INTERVAL_SECONDS)
        copy()
