"""What all pruners share: each is a scheduler around the one that suggests."""

from __future__ import annotations

import abc
import threading
from collections.abc import Sequence

import keras_tuner

from tfx_flock.errors import ConfigError
from tfx_flock.search import events
from tfx_flock.search.ledger import Trial
from tfx_flock.search.rungs import Rungs
from tfx_flock.search.scheduler import Decision, Description, Scheduler
from tfx_flock.search.space import Space
from tfx_flock.settings.work import Search


class Pruning(abc.ABC):
    """The base of all pruners."""

    def __init__(self, inner: Scheduler, oracle: keras_tuner.Oracle, search: Search) -> None:
        self.objective, self.rungs = inner.describe().objective, Rungs.of(search)
        if isinstance(oracle, keras_tuner.oracles.HyperbandOracle):
            raise ConfigError(
                "Search(pruner=...) cannot be used with Hyperband, which stops trials by rules of its own. "
                "Drop the pruner, or use keras_tuner.RandomSearch in tuner_fn."
            )
        if len(self.objective.parts) > 1:
            raise ConfigError("Search(pruner=...) needs a single objective. Drop the pruner, or keep one.")
        self._inner, self._lock = inner, threading.Lock()
        self._answers: dict[str, dict[tuple[str, float], Decision]] = {}

    @abc.abstractmethod
    def should_stop(self, progress: events.Progressed) -> bool:
        """Is called once for each point of a trial. Only the same `fit` of other trials may be compared with it."""

    @abc.abstractmethod
    def forget(self, settled: events.Settled) -> None: ...

    def describe(self) -> Description:
        return self._inner.describe()

    def replay(self, history: Sequence[events.Event]) -> None:
        self._inner.replay(history)
        for event in history:
            if isinstance(event, events.Progressed):
                self._answer(event)
            elif isinstance(event, events.Settled):
                self._end(event)

    def suggest(self) -> events.Proposed | None:
        return self._inner.suggest()

    def extend(self, max_trials: int) -> events.Extended:
        return self._inner.extend(max_trials)

    def on_declared(self, trial_id: str, declarations: Space) -> events.Declared:
        return self._inner.on_declared(trial_id, declarations)

    def on_progress(self, progress: events.Progressed) -> Decision:
        self._inner.on_progress(progress)
        return self._answer(progress)

    def on_result(self, trial: Trial) -> events.Settled:
        settled = self._inner.on_result(trial)
        self._end(settled)
        return settled

    def _answer(self, progress: events.Progressed) -> Decision:
        with self._lock:
            answers, point = self._answers.setdefault(progress.trial, {}), (progress.fit, progress.position)
            if point not in answers:
                is_too_soon = progress.is_early or progress.position < (self.rungs.first or 0)
                answers[point] = Decision.STOP if self.should_stop(progress) and not is_too_soon else Decision.CONTINUE
            return answers[point]

    def _end(self, settled: events.Settled) -> None:
        with self._lock:
            if self._answers.pop(settled.trial, None) is not None:
                self.forget(settled)
