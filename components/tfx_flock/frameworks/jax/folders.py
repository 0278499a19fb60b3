"""Orbax's processes must write to one folder, whose parts its first process then joins."""

from __future__ import annotations

from pathlib import Path

from tfx_flock.errors import JobError
from tfx_flock.recovery.collective import Collective


def refuse_unshared(workers: Collective, folder: str | Path) -> None:
    """Raises JobError if Orbax has left a shard in this worker's own `folder`."""
    if workers.rank and (shard := next(Path(folder).rglob("*.orbax-checkpoint-tmp*"), None)):
        raise JobError(
            f"Orbax has left {shard.name} on rank {workers.rank}, so the saved copy lacks that worker's shards. "
            "Give Orbax a folder that all workers share, or gather the arrays and save them from one process."
        )
