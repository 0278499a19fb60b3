"""How far a trial has got, in terms that mean the same for every trial of a search."""

from __future__ import annotations

import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from tfx_flock.search.rungs import Rungs


@dataclass
class EarlierTrials:
    """What a worker knows from its earlier trials."""

    planned_epochs: float = 0
    """For one model, over all its fits."""
    epoch_steps: weakref.WeakKeyDictionary[object, int] = field(default_factory=weakref.WeakKeyDictionary)
    """Of datasets that do not know their own length."""


@dataclass(frozen=True)
class Stage:
    """One fit of a trial, or one run of its custom loop. A pruner compares it with the same stage of other trials."""

    name: str = ""
    number: int = 0
    model_number: int = 0
    first_epoch: int = 0
    start: int = 0
    """The epochs that were planned for its model before it, so that EarlyStopping in one phase shifts no other."""
    planned: int = 0
    """The same, once it has ended."""
    steps_before: int = 0

    def position(self, done: int) -> int:
        return self.start + done - self.first_epoch


class Stages:
    """Numbers a trial's stages as they begin."""

    def __init__(self) -> None:
        self.latest = Stage()
        self._calls: Counter[str] = Counter()
        self._model: weakref.ref[object] | None = None
        self._steps, self._lock = 0, threading.Lock()

    def begin(self, call_site: str, model: object, epochs: range) -> Stage:
        """A custom loop has no `model`."""
        with self._lock:
            self._calls[call_site] += 1
            goes_on = model is not None and self._model is not None and self._model() is model
            self._model = None if model is None else weakref.ref(model)
            start = self.latest.planned if goes_on else epochs.start
            self.latest = Stage(
                name=f"{call_site}#{self._calls[call_site]}",
                number=self.latest.number + 1,
                model_number=self.latest.model_number + (not goes_on),
                first_epoch=epochs.start,
                start=start,
                planned=start + len(epochs),
                steps_before=max(self._steps, epochs.start),
            )
            return self.latest

    def step(self, stage: Stage, done: int) -> int:
        """The epochs that the trial has finished over all its stages, once this one has finished epoch `done`."""
        step = stage.steps_before + done - stage.first_epoch
        self._steps = max(self._steps, step)
        return step


class Timing:
    """The time that a trial has taken to start and to train. The start lasts until its first step has returned."""

    def __init__(self, rungs: Rungs | None, planned: Callable[[], float]) -> None:
        self._rungs, self._planned, self._began = rungs, planned, time.monotonic()
        self._first_step_at: float | None = None

    def on_step(self) -> None:
        self._first_step_at = self._first_step_at or time.monotonic()

    def is_early(self, position: float) -> bool:
        return bool(self._rungs and self._rungs.is_early(position, self._planned(), *self._seconds()))

    def estimate_seconds(self, position: float) -> float:
        """Of the whole trial."""
        start, training = self._seconds()
        return start + training * self._planned() / position

    def _seconds(self) -> tuple[float, float]:
        first = self._first_step_at or self._began
        return first - self._began, time.monotonic() - first
