"""Brings the files of a group's workers together, as each may have saved a shard of the model."""

from __future__ import annotations

import os
from pathlib import Path

from tfx_flock.recovery import archive, shared_folder
from tfx_flock.recovery.collective import Collective
from tfx_flock.storage.location import Location


def gather_files(workers: Collective, folder: str, occasion: str) -> None:
    """Adds to the chief's `folder` the files that only other workers have in theirs, as a shared disk would have.

    Every worker must call it, so the model counts only once all have finished, as under torchrun.
    """
    workers.meet(occasion)
    own = Location.of(folder)
    first, *others = workers.all_gather(list[str], [entry.name for entry in own.walk() if not entry.is_folder])
    owners = {name: rank for rank, names in reversed(list(enumerate(others, 1))) for name in names}
    for name in sorted(owners.keys() - set(first)):
        data = shared_folder.mapped(Path(folder, name)) if workers.rank == owners[name] else b""
        copy = archive.temporary_file() if workers.rank == 0 else Path(os.devnull)
        with copy.open("wb") as file:
            file.writelines(workers.broadcast_chunks(owners[name], data))
        if workers.rank == 0:
            (own / name).take(copy)
