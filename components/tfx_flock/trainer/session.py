"""What the functions of `tfx_flock.training` do inside a `run_fn`."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator, Mapping

from tfx_flock import frameworks
from tfx_flock.errors import JobError
from tfx_flock.frameworks.keras import fits
from tfx_flock.frameworks.loops.checkpoints import StateLoops
from tfx_flock.frameworks.step_session import StepSession
from tfx_flock.processes import activity
from tfx_flock.recovery.collective import Collective
from tfx_flock.runtime.program import Context
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.trainer.checkpoints import Checkpoints
from tfx_flock.trainer.progress import Progress

_TWO_KINDS = (
    "run_fn calls both restore_checkpoint and checkpoint_dir, which a restart could bring back from different steps. "
    "Keep all of the state in one of them."
)


class TrainerSession(StepSession):
    """The session of one process's `run_fn`."""

    def __init__(
        self, context: Context[TrainingPlan], workers: Collective, checkpoints: Checkpoints, progress: Progress
    ) -> None:
        super().__init__(workers, lambda: checkpoints.checkpointer, context.run.say)
        self._checkpoints, self._progress, self._has_loop = checkpoints, progress, False
        self._has_idle_evaluator = context.plan.settings.evaluator
        self._loops: StateLoops | None = None

    @contextlib.contextmanager
    def checking_loops(self) -> Iterator[None]:
        """Around `run_fn`."""
        try:
            yield
        except Exception:
            if self._loops and not frameworks.is_lost_peer(traceback.format_exc()):
                self._loops.check_last()
            raise
        if self._loops:
            self._loops.check_last()

    def checkpoint_dir(self) -> str:
        if self._has_loop:
            raise JobError(_TWO_KINDS)
        return super().checkpoint_dir()

    def restore_model(self, model: fits.Model) -> int:
        self._begin_loop()
        return self._checkpoints.restore_loop(model)

    def save_model(self, model: fits.Model, step: int) -> None:
        self._checkpoints.save_loop(model, step)

    def restore_state(self, state: object) -> tuple[object, int]:
        self._begin_loop()
        loops = self._state_loops()
        return loops.restore(state) if loops else (state, 0)

    def save_state(self, state: object, step: int) -> None:
        activity.beat()
        if isinstance(state, fits.Model):
            self._checkpoints.snapshots.take(state, step)
        elif self._has_idle_evaluator:
            self._has_idle_evaluator = False
            self.say("WARNING: the evaluator gets only Keras models' weights, so it scores nothing of this loop.")
        if loops := self._state_loops():
            loops.save(state, step)

    def report_metrics(self, metrics: Mapping[str, float], step: int | None, total: int | None = None) -> None:
        activity.beat()
        weights = None if fits.is_in_fit() else self._checkpoints.weights.digest()
        self._progress.on_report(dict(metrics), step, total, weights)

    def _begin_loop(self) -> None:
        if self.folder:
            raise JobError(_TWO_KINDS)
        self._has_loop = True

    def _state_loops(self) -> StateLoops | None:
        if self._loops is None and (checkpointer := self._checkpoints.checkpointer):
            self._loops = StateLoops(checkpointer, self._workers)
            self._undo.push(self._loops.undo)
        return self._loops
