"""The interface between the checkpointer and the place where a Trainer or a trial keeps its checkpoints."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from tfx_flock.recovery.uploads import Uploads


class CheckpointStore(Protocol):
    """Keeps one checkpoint for each call of `fit` or `restore_checkpoint`, under that call's name."""

    uploads: Uploads
    has_other_writers: bool
    """Whether other processes, such as other trials, may be writing to the same files of the user's."""

    def names(self) -> Collection[str]: ...

    def fetch(self, name: str, target: Path) -> None: ...

    def put(self, name: str, file: Path, is_progress: bool, is_last: bool) -> None:
        """Takes `file` away.

        Args:
            is_progress: false if this may be work that an earlier run had saved too.
            is_last: whether the fit has ended with it.
        """

    def discard(self, name: str) -> None: ...

    def finish(self) -> None:
        """Returns once all that was put has been stored."""

    def outlasts_restart(self, uri: str) -> bool: ...
