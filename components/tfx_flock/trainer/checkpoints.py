"""A training job's shared checkpoints: what a restarted gang resumes from, and the evaluator reads."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import keras

from tfx_flock.recovery import archive, fits
from tfx_flock.runtime.program import Context
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Epoch
from tfx_flock.storage.run import Run

MAX_FITS = 100
"""Each `fit` keeps a checkpoint, so a loop of thousands of them would fill the bucket."""
_LOOP = "loop"
_WEIGHTS = "model.weights.h5"


class Checkpoints:
    """They are `SERIES-STEP.zip`. Each `fit` of a run_fn is a series, and so is a custom loop."""

    def __init__(self, context: Context[TrainingPlan], model_run: str, on_epoch: Callable[[Epoch], None]) -> None:
        self._context, self._model_run, self._on_epoch = context, model_run, on_epoch
        self._run, self._scratch, self._replicas = context.run, context.scratch, context.plan.settings
        self._fits = 0
        # Listed before training starts, so that every worker chooses the same ones.
        self._latest = {name.partition("-")[0]: name for name in self._run.checkpoints.names()}

    def fit(self, fit: fits.Fit) -> fits.History:
        series, every = f"fit{self._fits:04d}", self._replicas.checkpoint_every
        self._fits += 1

        def after_epoch(epoch: Epoch) -> None:
            if every and self._fits <= MAX_FITS and (epoch.is_last or epoch.done % every == 0) and resumable.save():
                self._publish(series, epoch.done)
            self._on_epoch(epoch)

        resumable = fits.Resumable(fit, self._scratch / series / "model", after_epoch)
        if not self._keeps_own_backup(fit) and self._download(series) is not None:
            resumable.restore()
        try:
            return resumable.run()
        finally:
            shutil.rmtree(self._scratch / series, ignore_errors=True)

    def save_loop(self, model: keras.Model, step: int) -> None:
        (self._scratch / _LOOP).mkdir(exist_ok=True)
        model.save_weights(str(self._scratch / _LOOP / _WEIGHTS))
        self._publish(_LOOP, step)

    def restore_loop(self, model: keras.Model) -> int:
        step = self._download(_LOOP)
        if step is not None:
            model.load_weights(str(self._scratch / _LOOP / _WEIGHTS))
        return step or 0

    def _keeps_own_backup(self, fit: fits.Fit) -> bool:
        """Leaves resuming to the user's BackupAndRestore, unless workers would disagree about its state."""
        has_peers = self._context.has_peers
        for backup in [c for c in fit.callbacks if type(c).__name__ == "BackupAndRestore"]:
            folder = str(backup.backup_dir)
            is_lost = self._context.invocation.is_remote and Location.of(folder).is_local
            # Keras 3's has every worker write the same files, and each worker has a model_run of its own.
            is_unsound = is_lost or (has_peers and (fit.library is keras or folder.startswith(self._model_run)))
            if not (self._replicas.checkpoint_every and is_unsound):
                return True
            logging.getLogger(__name__).warning("BackupAndRestore is replaced by the job's own checkpoints.")
            fit.callbacks.remove(backup)
        return False

    def _download(self, series: str) -> int | None:
        return fetch(self._run, self._latest[series], self._scratch / series)[0] if series in self._latest else None

    def _publish(self, series: str, step: int) -> None:
        if self._context.name != "chief":
            return
        name, place = f"{series}-{step:012d}.zip", self._run.checkpoints
        archive.store(self._scratch / series, place / name)
        waiting = unevaluated(self._run) if self._replicas.evaluator else []
        for older in place.names():
            if older.startswith(f"{series}-") and older < name and older not in waiting:
                (place / older).delete()


def unevaluated(run: Run) -> list[str]:
    done = set(run.evaluated_checkpoints())
    return [name for name in run.checkpoints.names() if name not in done]


def fetch(run: Run, name: str, folder: Path) -> tuple[int, Path]:
    """Unpacks a checkpoint, and returns its step and its weights file."""
    shutil.rmtree(folder, ignore_errors=True)
    archive.fetch(run.checkpoints / name, folder)
    return int(name.removesuffix(".zip").partition("-")[2]), folder / _WEIGHTS
