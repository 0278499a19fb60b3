"""Gives a pruner values from inside the first epoch of a fit that has too few epochs to be stopped between them."""

from __future__ import annotations

import math
import time

from tfx_flock.frameworks.keras import scoring
from tfx_flock.frameworks.keras.fits import Fit, numbers
from tfx_flock.frameworks.listener import Step
from tfx_flock.schedulers import space
from tfx_flock.tuner.reporter import Reporter
from tfx_flock.tuner.stages import Stage
from tfx_flock.tuner.worker_state import WorkerState

_FEWEST_STEPS = 8
_BATCHES_FOR_EACH_STEP = 0.15
_TIME_SHARE, _FREE_SECONDS = 0.08, 0.5


class LongEpoch:
    """Scores one fit inside its first epoch, at `positions`, which are shares of that epoch."""

    def __init__(self, fit: Fit, stage: Stage, positions: list[float], reporter: Reporter, worker: WorkerState) -> None:
        self._stage, self._positions, self._reporter, self._worker = stage, positions, reporter, worker
        self._scorer = scoring.Scorer(fit.model, fit.arguments)
        self._spent = self._batch_seconds = 0.0
        reporter.obstacle = "its epoch has too few steps to score it inside"

    def on_step(self, step: Step, total: int | None) -> None:
        reporter = self._reporter
        if total is None and self._positions:
            reporter.obstacle = "the length of its epoch is unknown. Give steps_per_epoch"
        if not total:
            return
        due = [each for each in self._positions if step.batches_before < math.ceil(each * total) <= step.batches_done]
        if not due or due[-1] * total < _FEWEST_STEPS:
            return
        position, logs = due[-1], numbers(step.logs)
        batches = math.ceil(_BATCHES_FOR_EACH_STEP * position * total)
        allowed = max(_FREE_SECONDS, _TIME_SHARE * reporter.timing.estimate_seconds(position))
        is_dear = self._spent + batches * self._batch_seconds > allowed
        if self._worker.client.workers.broadcast(bool, lambda: reporter.timing.is_early(position) or is_dear):
            return
        if reporter.value_in(logs) is None:
            logs |= self._score(batches)
        if (value := reporter.value_in(logs)) is not None:
            reporter.on_value_inside_epoch(self._stage, position, value)

    def _score(self, batches: int) -> dict[str, float]:
        began, objective = time.monotonic(), self._worker.objective
        try:
            logs = numbers(self._scorer.score(batches))
        except Exception as error:  # The fit's own validation will raise whatever is the trial's fault.
            problem = error if isinstance(error, scoring.CannotScore) else f"scoring it raised {error!r:.300}"
            self._positions, self._reporter.obstacle = [], str(problem)
            return {}
        took = time.monotonic() - began
        # The first time is mostly tracing, which says nothing of the next.
        self._batch_seconds, self._spent = took / batches if self._spent else 0, self._spent + took
        if not set(space.describe_objective(objective).parts) <= set(logs):
            self._positions, self._reporter.obstacle = [], f"`evaluate` does not give {objective.name}"
        return logs
