"""Moves trial directories between a worker's private disk and the state directory."""

from __future__ import annotations

import io
import logging
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

from tfx_flock.oracles.proxy import OracleProxy
from tfx_flock.storage import Location

EPOCHS_FOLDER = "tfx-flock-epochs"
"""Our own, inside a trial's directory."""


class TrialFiles:
    """Each upload is one object under a name of its own, which counts only once the chief accepts it.

    So a worker that has lost its lease can overwrite nothing.
    """

    def __init__(self, tuner: Any, proxy: OracleProxy, store: Location, scratch: Path) -> None:
        self._proxy, self._store, self._scratch = proxy, store, scratch.resolve()
        self._make_directory = tuner.get_trial_dir
        self._present: dict[str, Path] = {}
        tuner.get_trial_dir = lambda trial_id: str(self.directory(str(trial_id)))

    def directory(self, trial_id: str) -> Path:
        """A trial's directory, holding what it saved on whichever worker."""
        if trial_id not in self._present:
            folder = self._present[trial_id] = Path(self._make_directory(trial_id))
            shutil.rmtree(folder / EPOCHS_FOLDER, ignore_errors=True)  # A killed worker's, in a lasting folder.
            proxy = self._proxy
            is_mine = proxy.trial is not None and trial_id == proxy.trial.trial_id
            if name := proxy.assignment["checkpoint"] if is_mine else proxy.checkpoint_of(trial_id):
                try:
                    zipfile.ZipFile(io.BytesIO((self._store / name).read())).extractall(folder)
                except (FileNotFoundError, zipfile.BadZipFile) as error:
                    if not is_mine:
                        raise
                    print(f"Trial {trial_id} starts again, as its checkpoint cannot be read: {error!r}")
        return self._present[trial_id]

    def upload(self, label: str, leave_out: str | None = None) -> str | None:
        """Saves the running trial's directory, and returns the object's name. None if it is empty."""
        assignment = self._proxy.assignment
        folder = self._present.get(assignment["trial"])
        if folder is None:
            return None
        files = [path.relative_to(folder) for path in _readable_files(folder)]
        files = [file for file in files if file.parts[0] != leave_out]
        if not files:
            return None
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zipped:
            for file in files:
                try:
                    zipped.write(folder / file, file)
                except (FileNotFoundError, PermissionError) as error:
                    logging.getLogger(__name__).warning("A trial's file is not kept: %r", error)
        name = f"{assignment['trial']}-{assignment['attempt']}-{label}.zip"
        (self._store / name).write(archive.getvalue(), durable=True)
        return name

    def clear(self) -> None:
        while self._present:
            folder = self._present.popitem()[1]
            # A subclass may keep its trials in a folder of the user's own.
            is_ours = folder.resolve().is_relative_to(self._scratch)
            shutil.rmtree(folder if is_ours else folder / EPOCHS_FOLDER, ignore_errors=True)


def _readable_files(folder: Path) -> list[Path]:
    """Not pipes, sockets or broken links, which hold nothing that another worker could use."""
    paths = (Path(root, name) for root, _, names in os.walk(folder) for name in names)
    return [path for path in paths if os.path.isfile(path) and not _has_undecodable_name(path.relative_to(folder))]


def _has_undecodable_name(path: Path) -> bool:
    return any("\udc80" <= character <= "\udcff" for character in str(path))
