"""Optuna's pruners."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import keras_tuner
import optuna

from tfx_flock.schedulers import own
from tfx_flock.schedulers.pruning import Pruning
from tfx_flock.search import events
from tfx_flock.search.scheduler import Scheduler
from tfx_flock.settings.work import Search

_Stage = tuple[str, bool]
"""A fit's name, and whether the points lie inside its first epoch."""


def median(inner: Scheduler, oracle: keras_tuner.Oracle, search: Search) -> Scheduler:
    return OptunaPruning(inner, oracle, search, lambda: optuna.pruners.MedianPruner(n_startup_trials=3))


def users(inner: Scheduler, oracle: keras_tuner.Oracle, search: Search) -> Scheduler:
    make = own.maker("pruner", search.pruner or "", optuna.pruners.BasePruner)
    make(0)  # So that a mistake shows before any trial runs.
    return OptunaPruning(inner, oracle, search, lambda: make(inner.describe().seed))


class OptunaPruning(Pruning):
    """An Optuna pruner.

    Each stage has a study of its own, since a pruner compares whatever was reported for one step.
    """

    def __init__(
        self,
        inner: Scheduler,
        oracle: keras_tuner.Oracle,
        search: Search,
        make: Callable[[], optuna.pruners.BasePruner],
    ) -> None:
        super().__init__(inner, oracle, search)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._make = make
        self._studies: dict[_Stage, optuna.Study] = {}
        self._running: dict[str, dict[_Stage, optuna.Trial]] = defaultdict(dict)

    def should_stop(self, progress: events.Progressed) -> bool:
        stage, trials = (progress.fit, progress.is_inside_epoch), self._running[progress.trial]
        if stage not in self._studies:
            self._studies[stage] = optuna.create_study(
                study_name=str(stage),  # Its Hyperband draws a trial's bracket from this.
                direction="maximize" if self.objective.direction == "max" else "minimize",
                pruner=self._make(),
                sampler=optuna.samplers.RandomSampler(),
            )
        if stage not in trials:
            trials[stage] = self._studies[stage].ask()
        smallest = min(self.rungs.inside_first_epoch(1), default=1) if progress.is_inside_epoch else 1
        trials[stage].report(progress.value, round(progress.position / smallest))
        return trials[stage].should_prune()

    def forget(self, settled: events.Settled) -> None:
        for stage, trial in self._running.pop(settled.trial).items():
            if settled.status is events.TrialStatus.COMPLETED:
                self._studies[stage].tell(trial, settled.score)
            else:
                self._studies[stage].tell(trial, state=optuna.trial.TrialState.PRUNED)
