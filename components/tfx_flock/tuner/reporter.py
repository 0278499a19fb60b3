"""Tells the coordinator how a trial is doing, and hears whether it is to stop."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping

from tfx_flock.search import confirming, messages
from tfx_flock.search.rungs import Rungs
from tfx_flock.search.scheduler import Decision
from tfx_flock.storage.notes import Epoch
from tfx_flock.tuner.progress import TrialPruned
from tfx_flock.tuner.stages import Stage, Stages, Timing
from tfx_flock.tuner.worker_state import WorkerState

_OWN_LOOP = "report_progress"


class Reporter:
    """The progress of one attempt at a trial, over all its stages.

    `prepare` is called before each message, and `on_lead` when the trial is ahead of all others.
    """

    def __init__(
        self, lease: messages.Lease, worker: WorkerState, prepare: Callable[[], None], on_lead: Callable[[], None]
    ) -> None:
        self._on_lead = on_lead
        self._lease, self._worker, self._objective, self._prepare = lease, worker, worker.objective, prepare
        can_be_pruned = worker.search.pruner and not confirming.round_of(lease.trial)
        self.rungs = Rungs.of(worker.search) if can_be_pruned else None
        self.fits, self._own_loops = Stages(), Stages()
        self.timing = Timing(self.rungs, self.planned_epochs)
        self.is_pruned = False
        self.values: list[float] = []
        """The objective's, after each whole epoch."""
        self.obstacle = "only its last epoch has the objective"
        """Why the pruner has had no chance, if it has had none."""
        self._value_inside_epoch = math.nan
        self._own_step: float = math.inf
        self._is_stop_due = self._could_stop = self._has_met_rung = False

    @property
    def best_value(self) -> float:
        best = max if self._objective.direction == "max" else min
        return best((value for value in self.values if not math.isnan(value)), default=self._value_inside_epoch)

    def planned_epochs(self) -> float:
        """A loop around `fit` looks like one short fit, until a trial has run to its end."""
        return max(self.fits.latest.planned, self._worker.earlier.planned_epochs)

    def value_in(self, logs: Mapping[str, float]) -> float | None:
        return float(self._objective.get_value(logs)) if self._objective.has_value(logs) else None

    def begin_fit(self, call_site: str, model: object, epochs: range) -> Stage:
        self._could_stop |= self._has_met_rung
        self.is_pruned |= self._is_stop_due
        if self.is_pruned:
            raise TrialPruned
        return self.fits.begin(call_site, model, epochs)

    def on_epoch(self, stage: Stage, epoch: Epoch, is_restored: bool) -> None:
        step, value = self.fits.step(stage, epoch.done), self.value_in(epoch.logs)
        self.values += [] if value is None else [value]
        if is_restored:
            return
        position = stage.position(epoch.done)
        should_stop = self._ask(stage, step, position, value, epoch.logs, self.timing.is_early(position))
        self._could_stop |= self._has_met_rung and not epoch.is_last
        # A trial that ends here has nothing to save by stopping, and only a further fit shows that it does not.
        self._is_stop_due = should_stop and epoch.is_last
        self.is_pruned |= should_stop and not epoch.is_last

    def on_value_inside_epoch(self, stage: Stage, position: float, value: float) -> None:
        self._value_inside_epoch = value
        self.is_pruned |= self._ask(stage, 0, position, value, {})
        self._could_stop |= self._has_met_rung

    def on_own_report(self, step: int, value: float, metrics: Mapping[str, float]) -> None:
        """A step that goes back begins another fold or execution."""
        if step < self._own_step:
            self._own_loops.begin(_OWN_LOOP, None, range(0))
        self._own_step, stage = step, self._own_loops.latest
        self.values.append(value)
        self.is_pruned |= self._ask(stage, self._own_loops.step(stage, step), step, value, metrics)
        self._could_stop |= self._has_met_rung
        if self.is_pruned:
            raise TrialPruned

    def end(self) -> None:
        """For a trial that ran to its end."""
        self._worker.earlier.planned_epochs = self.fits.latest.planned if self.fits.latest.start else 0
        if not self.rungs or self._could_stop:
            return
        if not self.values:
            self.obstacle = (
                f"no epoch's logs have {self._objective.name}. Log it from a metric or a callback, "
                "or call tfx_flock.report_progress"
            )
        elif self.rungs.first and self.rungs.first >= 1:
            self.obstacle = f"it had ended by first_rung={self.rungs.first:g}, which counts epochs. Lower that"
        self._worker.context.run.say(f"WARNING: the pruner had no chance to stop a trial, as {self.obstacle}.")

    def _ask(
        self,
        stage: Stage,
        step: int,
        position: float,
        value: float | None,
        metrics: Mapping[str, float],
        is_early: bool = False,
    ) -> bool:
        """Returns whether the pruner would stop the trial."""
        self._prepare()
        kept = dict(itertools.islice(metrics.items(), messages.MAX_METRICS))
        if len(kept) < len(metrics):
            warning = f"WARNING: a trial logs {len(metrics)} metrics, and only the first {len(kept)} get a curve."
            self._worker.context.run.say(warning)
        if self.rungs and value is not None:
            self._has_met_rung |= self.rungs.reached_by(position) is not None
        at = None if position == step else position
        progress = messages.Progress(*self._lease.fields, step, value, stage.name, at, is_early, kept)
        verdict = self._worker.client.ask(progress)
        if verdict.wants_weights:
            self._on_lead()
        return verdict.decision is Decision.STOP
