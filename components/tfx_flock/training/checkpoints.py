"""A training job's shared checkpoints: what a restarted group resumes from, and the evaluator reads."""

from __future__ import annotations

import contextlib
import io
import logging
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tfx_flock import cluster
from tfx_flock.storage import Location

if TYPE_CHECKING:
    from tfx_flock.training import fits

MAX_FITS = 100
"""Each `fit` keeps a checkpoint, so a loop of thousands of them would fill the bucket."""
_LOOP = "loop"
_WEIGHTS = "model.weights.h5"


class Store:
    """Checkpoints are `SERIES-STEP.zip`. Each `fit` of a run_fn is a series, and so is a custom loop.

    Args:
        is_private: whether a folder differs between workers, or is lost with a machine.
    """

    current: ClassVar[Store | None] = None

    def __init__(
        self,
        run: Location,
        scratch: Path,
        *,
        is_chief: bool,
        every: int,
        has_evaluator: bool,
        is_private: Callable[[str], bool],
    ) -> None:
        self._run, self._scratch, self._place = run, scratch, run / "checkpoints"
        self._is_chief, self._every, self._has_evaluator = is_chief, every, has_evaluator
        self._is_private = is_private
        self._fits = 0
        # Listed before training starts, so that every worker chooses the same ones.
        self._latest = {name.partition("-")[0]: name for name in self._place.names()}
        self.on_epoch: Callable[[fits.Epoch], None] = lambda epoch: None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        Store.current = self
        try:
            yield
        finally:
            Store.current = None

    def fit(self, fit: fits.Fit) -> Any:
        from tfx_flock.training import fits

        series = f"fit{self._fits:04d}"
        self._fits += 1

        def after_epoch(epoch: fits.Epoch) -> None:
            if (
                self._every
                and self._fits <= MAX_FITS
                and (epoch.is_last or epoch.done % self._every == 0)
                and resumable.save()
            ):
                self._publish(series, epoch.done)
            self.on_epoch(epoch)

        resumable = fits.Resumable(fit, self._scratch / series / "model", after_epoch)
        if not self._keeps_own_backup(fit) and self._download(series) is not None:
            resumable.restore()
        try:
            return resumable.run()
        finally:
            shutil.rmtree(self._scratch / series, ignore_errors=True)

    def save_loop(self, model: Any, step: int) -> None:
        (self._scratch / _LOOP).mkdir(exist_ok=True)
        model.save_weights(str(self._scratch / _LOOP / _WEIGHTS))
        self._publish(_LOOP, step)

    def restore_loop(self, model: Any) -> int:
        step = self._download(_LOOP)
        if step is not None:
            model.load_weights(str(self._scratch / _LOOP / _WEIGHTS))
        return step or 0

    def _keeps_own_backup(self, fit: fits.Fit) -> bool:
        """Leaves resuming to the user's BackupAndRestore, unless workers would disagree about its state."""
        for backup in [c for c in fit.callbacks if type(c).__name__ == "BackupAndRestore"]:
            # Keras 3's has every worker write the same files.
            is_racy = fit.library.__name__ == "keras" and cluster.current().size > 1
            if not (self._every and (is_racy or self._is_private(str(backup.backup_dir)))):
                return True
            logging.getLogger(__name__).warning("BackupAndRestore is replaced by the job's own checkpoints.")
            fit.callbacks.remove(backup)
        return False

    def _download(self, series: str) -> int | None:
        return fetch(self._run, self._latest[series], self._scratch / series)[0] if series in self._latest else None

    def _publish(self, series: str, step: int) -> None:
        if not self._is_chief:
            return
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as zipped:
            for file in (self._scratch / series).iterdir():
                zipped.write(file, file.name)
        name = f"{series}-{step:012d}.zip"
        (self._place / name).write(archive.getvalue())
        waiting = unevaluated(self._run) if self._has_evaluator else []
        for older in self._place.names():
            if older.startswith(f"{series}-") and older < name and older not in waiting:
                (self._place / older).delete()


def unevaluated(run: Location) -> list[str]:
    done = {name.removesuffix(".json") for name in (run / "evaluations").names()}
    return [name for name in (run / "checkpoints").names() if name not in done]


def fetch(run: Location, name: str, folder: Path) -> tuple[int, Path]:
    """Unpacks a checkpoint, and returns its step and its weights file."""
    shutil.rmtree(folder, ignore_errors=True)
    zipfile.ZipFile(io.BytesIO((run / "checkpoints" / name).read())).extractall(folder)
    return int(name.removesuffix(".zip").partition("-")[2]), folder / _WEIGHTS


def save_checkpoint(model: Any, step: int) -> None:
    """Shares a Keras model's weights from a custom loop. Every worker must call it at the same step.

    `model.fit` needs no such call. Outside a Trainer this does nothing.
    """
    if int(step) != step or step < 0:
        raise ValueError(f"save_checkpoint(step={step!r}): the step must be a whole number from 0.")
    if Store.current:
        Store.current.save_loop(model, int(step))


def restore_checkpoint(model: Any) -> int:
    """After a restart, loads what `save_checkpoint` last saved and returns its step. Otherwise returns 0."""
    return Store.current.restore_loop(model) if Store.current else 0
