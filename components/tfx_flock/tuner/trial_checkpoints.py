"""A trial's checkpoints. They lie in its directory, which travels whole, so its own files stay in step with them."""

from __future__ import annotations

import itertools
import json
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from tfx_flock import jsonable
from tfx_flock.compat.table import CHECKPOINTS
from tfx_flock.frameworks.keras import random_state
from tfx_flock.recovery import archive
from tfx_flock.search import messages
from tfx_flock.search.session import trial_file_name
from tfx_flock.storage.location import Location
from tfx_flock.tuner.trial_files import EPOCHS_FOLDER
from tfx_flock.tuner.worker_state import WorkerState

_GENERATORS = "generators.json"


class TrialCheckpoints:
    """The `CheckpointStore` of one attempt. `directory` is called only when there is something to keep or to find."""

    has_other_writers, keeps_previous = True, False

    def __init__(self, directory: Callable[[], Path], lease: messages.Lease, worker: WorkerState) -> None:
        self._directory, self._lease, self._context, self._client = directory, lease, worker.context, worker.client
        self.uploads = worker.uploads
        self._numbers, self._is_behind = itertools.count(1), False
        self._first_generators: Mapping[str, object] = {}
        if not worker.context.patches.problem(CHECKPOINTS):
            with worker.context.patches.guarding(CHECKPOINTS):
                self._first_generators = random_state.capture_quickly()

    @property
    def folder(self) -> Path:
        return self._directory() / EPOCHS_FOLDER

    def rewind_generators(self) -> None:
        """So that this attempt draws the weights, and splits the data, as the first did."""
        if self._first_generators and (file := self.folder / _GENERATORS).exists():
            self._first_generators = saved = json.loads(file.read_text())
            random_state.restore(saved)

    def names(self) -> list[str]:
        return [file.stem for file in self.folder.glob("*.zip")]

    def fetch(self, name: str, target: Path) -> None:
        shutil.copyfile(self.folder / f"{name}.zip", target)

    def put(self, name: str, file: Path, replaces: Collection[str], is_progress: bool, is_urgent: bool) -> None:
        Location.of(self.folder / _GENERATORS).write_json(jsonable.plain(self._first_generators))
        Location.of(self.folder / f"{name}.zip").take(file)
        for each in replaces:
            (self.folder / f"{each}.zip").unlink(missing_ok=True)
        self._is_behind = True
        if is_urgent:
            self._upload()

    def discard(self, name: str, is_progress: bool = False) -> None:
        (self.folder / f"{name}.zip").unlink(missing_ok=True)
        if self._client.is_leader:
            self._upload()

    def finish(self) -> None:
        if self._is_behind:
            self._upload()
        self.uploads.finish()

    def outlasts_restart(self, uri: str) -> bool:
        return uri.startswith(str(self._directory())) or self._context.outlasts_restart(uri)

    def _upload(self) -> None:
        lease, self._is_behind = self._lease, False
        saved = messages.Save(*lease.fields, trial_file_name(lease, next(self._numbers)))
        if file := archive.pack(self._directory()):
            target = self._context.run.state.trial_files / saved.checkpoint
            self.uploads.send(file, target, lambda: self._client.tell(saved))
