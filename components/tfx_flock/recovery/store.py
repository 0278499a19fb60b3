"""The interface between the checkpointer and the place where a Trainer or a trial keeps its checkpoints."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from tfx_flock.recovery.uploads import Uploads


class CheckpointStore(Protocol):
    """Keeps files by name, for the calls of `fit` and `restore_checkpoint` in one `run_fn` or one trial."""

    uploads: Uploads
    has_other_writers: bool
    """Whether other processes, such as other trials, may be writing to the same files of the user's."""
    keeps_previous: bool
    """Whether a checkpoint stays beside the next one, in case that one cannot be used."""

    def names(self) -> Collection[str]: ...

    def fetch(self, name: str, target: Path) -> None: ...

    def put(self, name: str, file: Path, replaces: Collection[str], is_progress: bool, is_urgent: bool) -> None:
        """Takes `file` away.

        Args:
            replaces: the names to delete once it has arrived.
            is_progress: whether the run has gained more than it had to repeat.
            is_urgent: false if it may wait on this machine until a later file goes.
        """

    def discard(self, name: str, is_progress: bool = False) -> None: ...

    def finish(self) -> None:
        """Returns once all that was put has been stored."""

    def outlasts_restart(self, uri: str) -> bool: ...
