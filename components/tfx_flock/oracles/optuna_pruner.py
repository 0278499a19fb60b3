"""Optuna's pruners, fed by the chief's progress reports."""

from __future__ import annotations

import optuna

_STATES = optuna.trial.TrialState


class OptunaPruner:
    def __init__(self, name: str, direction: str) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        pruner = (
            # The default minimum, "auto", prunes nothing until a whole trial has completed.
            optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
            if name == "asha"
            else optuna.pruners.MedianPruner(n_startup_trials=3)
        )
        self._study = optuna.create_study(
            direction="maximize" if direction == "max" else "minimize",
            pruner=pruner,
            sampler=optuna.samplers.RandomSampler(),
        )
        self._running: dict[str, tuple[optuna.Trial, dict[int, bool]]] = {}

    def should_prune(self, trial_id: str, step: int, value: float) -> bool:
        if trial_id not in self._running:
            self._running[trial_id] = self._study.ask(), {}
        trial, answers = self._running[trial_id]
        if step not in answers:
            trial.report(value, step)
            answers[step] = bool(trial.should_prune())
        return answers[step]

    def forget(self, trial_id: str, completed: bool) -> None:
        if trial_id in self._running:
            trial, _ = self._running.pop(trial_id)
            # Pruners read the reported steps, and never the final value.
            self._study.tell(trial, 0.0 if completed else None, _STATES.COMPLETE if completed else _STATES.PRUNED)
