"""Moves trial directories between a worker's private disk and the state directory."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path

from tfx_flock.recovery import archive
from tfx_flock.storage.location import Location

EPOCHS_FOLDER = "tfx-flock-epochs"
"""Our own, inside a trial's directory."""
_NOT_THE_USERS = (EPOCHS_FOLDER, "checkpoint.weights.h5", "build_config.json")
"""The others are keras-tuner's."""


class TrialFiles:
    """The trial directories on one worker."""

    def __init__(self, make_directory: Callable[[str], str], store: Location, scratch: Path) -> None:
        self._make_directory, self._store, self._scratch = make_directory, store, scratch.resolve()
        self._present: dict[str, Path] = {}

    def directory(self, trial_id: str, find_checkpoint: Callable[[], str | None] = lambda: None) -> Path:
        """A trial's directory, holding what it saved on whichever worker. Raises what `archive.fetch` does."""
        if trial_id not in self._present:
            folder = self._present[trial_id] = Path(self._make_directory(trial_id))
            shutil.rmtree(folder / EPOCHS_FOLDER, ignore_errors=True)  # A killed worker's, in a lasting folder.
            if name := find_checkpoint():
                archive.fetch(self._store / name, folder)
        return self._present[trial_id]

    def has_users_files(self, trial_id: str) -> bool:
        folder = self._present.get(trial_id)
        return any(each.name not in _NOT_THE_USERS for each in folder.iterdir()) if folder else False

    def upload(self, trial_id: str, name: str) -> str | None:
        """Returns `name`, or None if the trial wrote nothing. The object counts once the coordinator accepts it."""
        if (folder := self._present.get(trial_id)) and (file := archive.pack(folder, leave_out=EPOCHS_FOLDER)):
            (self._store / name).take(file, durable=True)
            return name
        return None

    def clear(self) -> None:
        while self._present:
            folder = self._present.popitem()[1]
            # A subclass may keep its trials in a folder of the user's own.
            is_ours = folder.resolve().is_relative_to(self._scratch)
            shutil.rmtree(folder if is_ours else folder / EPOCHS_FOLDER, ignore_errors=True)
