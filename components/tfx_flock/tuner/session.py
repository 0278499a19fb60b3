"""What the functions of `tfx_flock.training` do inside a trial."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import keras_tuner

from tfx_flock.frameworks.step_session import StepSession
from tfx_flock.recovery.checkpointer import Checkpointer
from tfx_flock.tuner import progress
from tfx_flock.tuner.reporter import Reporter
from tfx_flock.tuner.worker_state import WorkerState


class TrialSession(StepSession):
    """The session of one attempt at a trial."""

    def __init__(
        self, worker: WorkerState, reporter: Reporter, find_checkpointer: Callable[[], Checkpointer | None]
    ) -> None:
        super().__init__(worker.client.workers, find_checkpointer, worker.context.run.say)
        self._reporter, self._executions = reporter, getattr(worker.user.tuner, "executions_per_trial", 1)

    def checkpoint_dir(self) -> str:
        if self._executions > 1:
            raise keras_tuner.errors.FatalValueError(
                f"With executions_per_trial={self._executions}, each execution would resume from the last one's "
                "checkpoint_dir(). Repeat the training in a loop of your own, with a subfolder for each round."
            )
        return super().checkpoint_dir()

    def report_scores(self, number: int, metrics: Mapping[str, float]) -> None:
        if (value := self._reporter.value_in(metrics)) is not None:
            progress.report_progress(number, value, metrics)
