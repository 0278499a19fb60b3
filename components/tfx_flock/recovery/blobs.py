"""The large values of one checkpoint, by their digests, so that what several workers hold is stored once."""

from __future__ import annotations

import hashlib
import os
import tempfile
from pathlib import Path

from tfx_flock.recovery.checkpoint import Writer
from tfx_flock.recovery.collective import Collective


class Blobs:
    """One worker's values, and on rank 0 also those that only other workers hold."""

    def __init__(self) -> None:
        self._own: dict[str, memoryview] = {}
        self._received = tempfile.TemporaryDirectory()

    def put(self, data: memoryview) -> str:
        self._own[digest := hashlib.sha256(data).hexdigest()[:32]] = data
        return digest

    def gather(self, workers: Collective) -> None:
        """Every worker must call it at the same point."""
        first, *others = workers.all_gather(list[str], list(self._own))
        owners = {digest: rank for rank, digests in enumerate(others, 1) for digest in digests}
        for digest in sorted(owners.keys() - set(first)):
            with open(Path(self._received.name, digest) if workers.rank == 0 else os.devnull, "wb") as file:
                file.writelines(workers.broadcast_chunks(owners[digest], self._own.get(digest, b"")))

    def write(self, writer: Writer) -> dict[str, str]:
        """Returns the name of each in the checkpoint."""
        names = {digest: writer.put(data) for digest, data in self._own.items()}
        for file in Path(self._received.name).iterdir():
            with file.open("rb") as stream:
                names[file.name] = writer.put_stream(stream)
        return names

    def close(self) -> None:
        self._received.cleanup()
