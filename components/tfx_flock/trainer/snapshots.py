"""The weights that training hands to the evaluator. They are `GENERATION-NUMBER-STEP.zip`, so they sort by age."""

from __future__ import annotations

import itertools
import shutil
import threading
from pathlib import Path

from tfx_flock.frameworks.keras.fits import Model
from tfx_flock.recovery import archive
from tfx_flock.recovery.uploads import Uploads
from tfx_flock.runtime.program import Context
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.storage.run import Run

_WEIGHTS = "model.weights.h5"


class Snapshots:
    """The writer of the weights that the evaluator scores."""

    def __init__(self, context: Context[TrainingPlan], generation: int, uploads: Uploads) -> None:
        self._context, self._generation, self._uploads = context, generation, uploads
        self._numbers, self._is_wanted = itertools.count(), context.plan.settings.evaluator

    def take(self, model: Model, step: int) -> None:
        """Under a multi-worker strategy, every worker must call it."""
        if not self._is_wanted:
            return
        (folder := self._context.scratch / f"snapshot-{threading.get_ident()}").mkdir(exist_ok=True)
        try:
            model.save_weights(str(folder / _WEIGHTS))
        except (ValueError, TypeError, AttributeError, NotImplementedError, OSError) as error:
            self._context.run.say(f"WARNING: the evaluator misses a checkpoint, as save_weights failed: {error}")
            return
        if self._context.name == "chief" and (file := archive.pack(folder)):
            name = f"{self._generation:06d}-{next(self._numbers):09d}-{step}.zip"
            self._uploads.send(file, self._context.run.checkpoints / name)


def unevaluated(run: Run) -> list[str]:
    names = run.checkpoints.names()
    return sorted(set(names) - set(run.evaluated_checkpoints())) if names else []


def fetch(run: Run, name: str, folder: Path) -> tuple[int, Path]:
    """Unpacks one, and returns its step and its weights file."""
    shutil.rmtree(folder, ignore_errors=True)
    archive.fetch(run.checkpoints / name, folder)
    return int(name.removesuffix(".zip").rpartition("-")[2]), folder / _WEIGHTS
