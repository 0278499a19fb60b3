"""What the functions of `tfx_flock.training` do inside a `run_fn`."""

from __future__ import annotations

from collections.abc import Mapping

from tfx_flock.frameworks.keras import fits
from tfx_flock.frameworks.loops.checkpoints import StateLoops
from tfx_flock.frameworks.step_session import StepSession
from tfx_flock.processes import activity
from tfx_flock.recovery.collective import Collective
from tfx_flock.runtime.program import Context
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.trainer.checkpoints import Checkpoints
from tfx_flock.trainer.progress import Progress


class TrainerSession(StepSession):
    """The session of one process's `run_fn`."""

    def __init__(
        self, context: Context[TrainingPlan], workers: Collective, checkpoints: Checkpoints, progress: Progress
    ) -> None:
        super().__init__(workers, lambda: checkpoints.checkpointer, context.run.say)
        self._checkpoints, self._progress, self.metrics = checkpoints, progress, progress.reported
        self._has_idle_evaluator = context.plan.settings.evaluator
        self._loops: StateLoops | None = None

    def restore_model(self, model: fits.Model) -> int:
        return self._checkpoints.restore_loop(model)

    def save_model(self, model: fits.Model, step: int) -> None:
        self._checkpoints.save_loop(model, step)

    def restore_state(self, state: object) -> tuple[object, int]:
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
        self._progress.on_report(dict(metrics), step, total)

    def _state_loops(self) -> StateLoops | None:
        if self._loops is None and (checkpointer := self._checkpoints.checkpointer):
            self._loops = StateLoops(checkpointer, self._workers, self.metrics)
            self._undo.push(self._loops.undo)
        return self._loops
