"""Optuna's pruners, each as a scheduler around the one that suggests."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import keras_tuner
import optuna

from tfx_flock.errors import ConfigError
from tfx_flock.search import events
from tfx_flock.search.ledger import Trial
from tfx_flock.search.scheduler import Decision, Description, Scheduler
from tfx_flock.search.space import Space
from tfx_flock.settings.work import Search

_STATES = optuna.trial.TrialState


def asha(inner: Scheduler, oracle: keras_tuner.Oracle, search: Search) -> Scheduler:
    # The default minimum, "auto", prunes nothing until a whole trial has completed.
    return Pruning(inner, oracle, optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3))


def median(inner: Scheduler, oracle: keras_tuner.Oracle, search: Search) -> Scheduler:
    return Pruning(inner, oracle, optuna.pruners.MedianPruner(n_startup_trials=3))


class Pruning:
    def __init__(self, inner: Scheduler, oracle: keras_tuner.Oracle, pruner: optuna.pruners.BasePruner) -> None:
        objective = inner.describe().objective
        if isinstance(oracle, keras_tuner.oracles.HyperbandOracle):
            raise ConfigError(
                "Search(pruner=...) cannot be used with Hyperband, which stops trials by rules of its own. "
                "Drop the pruner, or use keras_tuner.RandomSearch in tuner_fn."
            )
        if len(objective.parts) > 1:
            raise ConfigError("Search(pruner=...) needs a single objective. Drop the pruner, or keep one.")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._inner = inner
        self._study = optuna.create_study(
            direction="maximize" if objective.direction == "max" else "minimize",
            pruner=pruner,
            sampler=optuna.samplers.RandomSampler(),
        )
        self._running: dict[str, tuple[optuna.Trial, dict[int, Decision]]] = {}
        self._lock = threading.Lock()

    def describe(self) -> Description:
        return self._inner.describe()

    def replay(self, history: Sequence[events.Event]) -> None:
        self._inner.replay(history)
        for event in history:
            if isinstance(event, events.Progressed):
                self.on_progress(event.trial, event.step, event.value)
            elif isinstance(event, events.Settled):
                self._forget(event)

    def suggest(self) -> events.Proposed | None:
        return self._inner.suggest()

    def on_declared(self, trial_id: str, declarations: Space) -> events.Declared:
        return self._inner.on_declared(trial_id, declarations)

    def on_progress(self, trial_id: str, step: int, value: float) -> Decision:
        with self._lock:
            if trial_id not in self._running:
                self._running[trial_id] = self._study.ask(), {}
            trial, decisions = self._running[trial_id]
            if step not in decisions:
                trial.report(value, step)
                decisions[step] = Decision.STOP if trial.should_prune() else Decision.CONTINUE
            return decisions[step]

    def on_result(self, trial: Trial) -> events.Settled:
        settled = self._inner.on_result(trial)
        self._forget(settled)
        return settled

    def _forget(self, settled: events.Settled) -> None:
        with self._lock:
            if settled.trial in self._running:
                trial, _ = self._running.pop(settled.trial)
                # Pruners read the reported steps, and never the final value.
                if settled.status is events.TrialStatus.COMPLETED:
                    self._study.tell(trial, 0.0)
                else:
                    self._study.tell(trial, state=_STATES.PRUNED)
