"""Tells the coordinator how a trial is doing, and hears whether it is to stop."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import cast

import keras
import keras_tuner
import tensorflow as tf

from tfx_flock.recovery import places
from tfx_flock.recovery.fits import Fit
from tfx_flock.recovery.resumable import Stride
from tfx_flock.search import messages
from tfx_flock.search.rungs import Rungs
from tfx_flock.search.scheduler import Decision
from tfx_flock.storage.notes import Epoch
from tfx_flock.tuner.course import Course, Hindsight, Timing
from tfx_flock.tuner.group import Group
from tfx_flock.tuner.long_epoch import LongEpoch
from tfx_flock.tuner.progress import TrialPruned

_OWN_LOOP = "report_progress"


class Reporter:
    """With no `rungs`, nothing can stop the trial. `prepare` is called before each message."""

    def __init__(
        self,
        lease: tuple[str, str, int],
        group: Group,
        objective: keras_tuner.Objective,
        rungs: Rungs | None,
        hindsight: Hindsight,
        prepare: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        self._say, self._own_course = say, Course()
        self._lease, self._group, self._objective, self._prepare = lease, group, objective, prepare
        self._rungs, self._hindsight, self.course = rungs, hindsight, Course()
        self.is_pruned = False
        self._values: list[float] = []
        self._glimpse = math.nan
        self._long_epoch: LongEpoch | None = None
        self._data: tf.data.Dataset | None = None
        self._model: keras.Model | None = None
        self._timing = Timing(rungs, self._planned)
        self._first_epoch_steps = 0
        self._own_step: float = math.inf
        self._is_stop_due = self._could_stop = self._has_met_rung = False

    @property
    def best_value(self) -> float:
        best = max if self._objective.direction == "max" else min
        return best((value for value in self._values if not math.isnan(value)), default=self._glimpse)

    def begin_fit(self, fit: Fit) -> None:
        first, epochs = (int(cast(int, fit.arguments.get(*each))) for each in (("initial_epoch", 0), ("epochs", 1)))
        self._could_stop |= self._has_met_rung
        if self._is_stop_due:
            self.is_pruned = True
            raise TrialPruned
        self.course.begin(" ".join(places.here().lines), fit.model, first, epochs)
        data, self._model, self._long_epoch = fit.arguments.get("x"), fit.model, None
        self._data, self._first_epoch_steps = data if isinstance(data, tf.data.Dataset) else None, 0
        if self._rungs and not self._values and not self.course.start:
            positions = self._rungs.inside_first_epoch(self._planned())
            self._long_epoch = LongEpoch(fit, positions, self._objective, self._group, self._tell_inside)

    def on_step(self, stride: Stride) -> bool:
        self._timing.on_step()
        self._first_epoch_steps = stride.done
        if self._long_epoch is None:
            return False
        total = stride.total or (None if self._data is None else self._hindsight.epoch_steps.get(self._data))
        return self._long_epoch.on_step(stride, total, self._timing)

    def on_epoch(self, epoch: Epoch, is_restored: bool) -> bool:
        step, value = self.course.step(epoch.done), self.value_in(epoch.logs)
        self._values += [] if value is None else [value]
        if self._data is not None and self._first_epoch_steps and self._model and not self._model.stop_training:
            self._hindsight.epoch_steps[self._data] = self._first_epoch_steps
        if is_restored:
            return False
        position = self.course.position(epoch.done)
        progress = self._progress(step, value, self.course.fit, position, epoch.logs)
        progress = dataclasses.replace(progress, is_early=self._timing.is_early(position))
        should_stop = self._ask(progress, may_stop=not epoch.is_last)
        # A trial that ends here has nothing to save by stopping, and only a further fit shows that it does not.
        self._is_stop_due = should_stop and epoch.is_last
        self.is_pruned = should_stop and not epoch.is_last
        return self.is_pruned

    def on_own_report(self, step: int, value: float, metrics: Mapping[str, float]) -> None:
        """A step that goes back begins another fold or execution."""
        if step < self._own_step:
            self._own_course.begin(_OWN_LOOP, None, 0, 0)
        self._own_step = step
        self._values.append(value)
        progress = self._progress(self._own_course.step(step), value, self._own_course.fit, step, metrics)
        if self._ask(progress, may_stop=True):
            self.is_pruned = True
            raise TrialPruned

    def value_in(self, logs: Mapping[str, float]) -> float | None:
        return float(self._objective.get_value(logs)) if self._objective.has_value(logs) else None

    def end(self) -> None:
        """For a trial that ran to its end."""
        self._hindsight.planned_epochs = self.course.planned if self.course.start else 0
        if self._rungs and not self._could_stop:
            self._say(f"WARNING: the pruner had no chance to stop a trial, as {self._obstacle(self._rungs)}.")

    def note_value(self, value: float) -> None:
        self._values.append(value)

    def _obstacle(self, rungs: Rungs) -> str:
        if not self._values:
            return (
                f"no epoch's logs have {self._objective.name}. Log it from a metric or a callback, "
                "or call tfx_flock.report_progress"
            )
        if rungs.first and rungs.first >= 1:
            return f"it had ended by first_rung={rungs.first:g}, which counts epochs. Lower that"
        return self._long_epoch.obstacle if self._long_epoch else "only its last epoch has the objective"

    def _planned(self) -> float:
        """A loop around `fit` looks like one short fit, until a trial has run to its end."""
        return max(self.course.planned, self._hindsight.planned_epochs)

    def _tell_inside(self, position: float, value: float) -> bool:
        self._glimpse = value
        self.is_pruned = self._ask(self._progress(0, value, self.course.fit, position, {}), may_stop=True)
        return self.is_pruned

    def _progress(
        self, step: int, value: float | None, fit: str, at: float, metrics: Mapping[str, float]
    ) -> messages.Progress:
        kept = dict(itertools.islice(metrics.items(), messages.MAX_METRICS))
        if len(kept) < len(metrics):
            self._say(f"WARNING: a trial logs {len(metrics)} metrics, and only the first {len(kept)} get a curve.")
        return messages.Progress(*self._lease, step, value, fit, None if at == step else at, metrics=kept)

    def _ask(self, progress: messages.Progress, may_stop: bool) -> bool:
        self._prepare()
        if self._rungs and progress.value is not None:
            self._has_met_rung |= self._rungs.reached_by(progress.at or progress.step) is not None
            self._could_stop |= self._has_met_rung and may_stop
        return (
            self._group.agree(messages.Verdict, functools.partial(self._group.line.call, progress)).decision
            is Decision.STOP
        )
