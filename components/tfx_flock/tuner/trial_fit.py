"""One `fit` inside a trial: what it tells the trial's reporter, and the weights that it offers as the best."""

from __future__ import annotations

from tfx_flock.compat.table import CHECKPOINTS
from tfx_flock.frameworks.keras.fits import Fit
from tfx_flock.frameworks.listener import FitListener, Step
from tfx_flock.recovery import call_site
from tfx_flock.storage.notes import Epoch
from tfx_flock.tuner.best_weights import BestWeights
from tfx_flock.tuner.long_epoch import LongEpoch
from tfx_flock.tuner.reporter import Reporter
from tfx_flock.tuner.worker_state import WorkerState


class TrialFit(FitListener):
    """The listener of a trial's fit. Making it raises TrialPruned if the trial is to stop before this fit."""

    def __init__(self, fit: Fit, reporter: Reporter, weights: BestWeights, worker: WorkerState) -> None:
        self._fit, self._reporter, self._weights, self._lengths = fit, reporter, weights, worker.earlier.epoch_steps
        self.stage = reporter.begin_fit(" ".join(call_site.here().lines), fit.model, fit.epochs)
        self._long_epoch: LongEpoch | None = None
        self._first_epoch_steps = 0
        is_first_fit = not reporter.values and not self.stage.start
        if reporter.rungs and is_first_fit and not worker.context.patches.problem(CHECKPOINTS):
            positions = reporter.rungs.inside_first_epoch(reporter.planned_epochs())
            self._long_epoch = LongEpoch(fit, self.stage, positions, reporter, worker)

    def on_first_epoch_step(self, step: Step) -> bool:
        self._reporter.timing.on_step()
        self._first_epoch_steps, dataset = step.batches_done, self._fit.dataset
        if self._long_epoch:
            self._long_epoch.on_step(
                step, step.batches_in_epoch or (None if dataset is None else self._lengths.get(dataset))
            )
        return self._reporter.is_pruned

    def on_epoch(self, epoch: Epoch, is_restored: bool) -> bool:
        if self._fit.dataset is not None and self._first_epoch_steps and not self._fit.model.stop_training:
            self._lengths[self._fit.dataset] = self._first_epoch_steps
        if not is_restored and (value := self._reporter.value_in(epoch.logs)) is not None:
            self._offer(value, is_ending=False)
        self._reporter.on_epoch(self.stage, epoch, is_restored)
        return self._reporter.is_pruned

    def on_end(self, epoch: Epoch) -> None:
        self._offer(self._reporter.value_in(epoch.logs), is_ending=True)

    def on_unwatched(self) -> None:
        self._weights.is_wanted = False

    def _offer(self, value: float | None, is_ending: bool) -> None:
        if not self._reporter.is_pruned:
            self._weights.offer(self._fit.model, 2 * self.stage.number, self.stage.model_number, value, is_ending)
