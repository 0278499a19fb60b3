"""Optuna's samplers, drawing from a keras-tuner space."""

from __future__ import annotations

import warnings
from typing import Any

import optuna

from tfx_flock.compat import hyperparameters
from tfx_flock.oracles import samplers, space
from tfx_flock.search.ledger import Trial, Values

_STATES = optuna.trial.TrialState


class OptunaSampler(samplers.Distinct):
    def __init__(self, oracle: Any, name: str, directions: dict[str, str]) -> None:
        super().__init__(oracle)
        self._name, self._directions = name, directions
        self._study: optuna.Study | None = None
        self._running: dict[str, optuna.Trial] = {}
        self._axes: list[_Axis] = []

    def suggest(self, trial_id: str) -> Values | None:
        drawn = self._draw(trial_id)
        values = self.untried(drawn)
        if values is not drawn:
            self._withdraw(trial_id)
        return values if values is drawn or values is None else self.impose(trial_id, values)

    def impose(self, trial_id: str, values: Values) -> Values:
        study, fixed = self._open(), {}
        for axis in self._axes:
            if space.is_active(axis.hp, values) and axis.hp.name in values:
                fixed[axis.key] = axis.locate(values[axis.hp.name])
        study.enqueue_trial(fixed)
        self._draw(trial_id)
        return values

    def replay(self, trial_id: str, values: Values) -> bool:
        # Sampling again moves QMC along its sequence, and rebuilds the generations of CMA-ES and NSGA-II.
        # TPE has no such state, and is the slow one.
        if self._name == "tpe" or not self._draw(trial_id).items() <= values.items():
            self._withdraw(trial_id)
            self.impose(trial_id, values)
        return True

    def _draw(self, trial_id: str) -> Values:
        trial = self._running[trial_id] = self._open().ask()
        return space.walk(self.oracle.hyperparameters.space, lambda position, _: self._axes[position].draw(trial))

    def _withdraw(self, trial_id: str) -> None:
        if trial_id in self._running:
            self._open().tell(self._running.pop(trial_id), state=_STATES.FAIL)

    def observe(self, trial: Trial, verdict: dict[str, Any]) -> None:
        study, running = self._open(), self._running.pop(trial.id)
        if verdict["status"] == "completed":
            is_single = len(self._directions) == 1
            study.tell(running, verdict["score"] if is_single else list(verdict["objectives"].values()))
        elif len(self._directions) > 1:
            study.tell(running, state=_STATES.FAIL)
        else:
            # TPE ranks pruned trials by how far they got, and puts those with no report last. It would
            # ignore a failed trial, and keep proposing its neighbours.
            if verdict["status"] == "pruned":
                running.report(verdict["score"], max(trial.curve, default=0))
            study.tell(running, state=_STATES.PRUNED)

    def _open(self) -> optuna.Study:
        """Made on first use, since a resumed search sets the oracle's seed first."""
        hps = self.oracle.hyperparameters.space
        self._axes += [_Axis(position, hps[position]) for position in range(len(self._axes), len(hps))]
        if self._study is None:
            optuna.logging.set_verbosity(optuna.logging.ERROR)
            warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
            directions: Any = ["maximize" if way == "max" else "minimize" for way in self._directions.values()]
            self._study = optuna.create_study(directions=directions, sampler=self._make_sampler())
        return self._study

    def _make_sampler(self) -> optuna.samplers.BaseSampler:
        seed, budget = self.oracle.seed % 2**32, self.oracle.max_trials or 250
        if self._name == "tpe":
            # A resumed search must not draw its first random points again.
            seed = (seed + self.resumed_trials) % 2**32
            return optuna.samplers.TPESampler(seed=seed, multivariate=True, group=True, constant_liar=True)
        if self._name == "qmc":
            return optuna.samplers.QMCSampler(seed=seed, scramble=True, warn_independent_sampling=False)
        if self._name == "cmaes":
            return optuna.samplers.CmaEsSampler(seed=seed, warn_independent_sampling=False, consider_pruned_trials=True)
        return optuna.samplers.NSGAIISampler(seed=seed, population_size=min(50, max(8, budget // 5)))


class _Axis:
    """One hyperparameter as an Optuna parameter. Stepped and ordered ones are sampled by rank."""

    def __init__(self, position: int, hp: Any) -> None:
        self.hp = hp
        self.key = f"{position}:{hp.name}"  # Two conditions may each declare the same name.
        self._is_numeric = isinstance(hp, space.hp_types.Int | space.hp_types.Float)
        self._is_ranked = bool(hp.step if self._is_numeric else getattr(hp, "ordered", False))
        self._is_arithmetic = self._is_numeric and self._is_ranked and hp.sampling == "linear"
        if self._is_arithmetic:
            self._count = hyperparameters.step_count(hp)
        elif self._is_ranked or not self._is_numeric:
            self._options = list(space.every_value(hp))
            self._options = sorted(self._options) if self._is_ranked else self._options
            self._count = len(self._options)

    def draw(self, trial: optuna.Trial) -> Any:
        hp = self.hp
        if self._is_ranked:
            rank = trial.suggest_int(self.key, 0, self._count - 1)
            return hyperparameters.step_value(hp, rank) if self._is_arithmetic else self._options[rank]
        if not self._is_numeric:
            return trial.suggest_categorical(self.key, self._options)
        suggest: Any = trial.suggest_int if isinstance(hp, space.hp_types.Int) else trial.suggest_float
        return self._mirror(suggest(self.key, hp.min_value, hp.max_value, log=hp.sampling != "linear"))

    def locate(self, value: Any) -> Any:
        """The Optuna value nearest to `value`, which may be a default that lies between steps."""
        hp = self.hp
        if self._is_arithmetic:
            return min(max(round((value - hp.min_value) / hp.step), 0), self._count - 1)
        if self._is_ranked:
            return min(range(self._count), key=lambda rank: abs(self._options[rank] - value))
        return self._mirror(value) if self._is_numeric else value

    def _mirror(self, value: Any) -> Any:
        hp = self.hp
        value = hp.max_value + hp.min_value - value if hp.sampling == "reverse_log" else value
        return min(max(value, hp.min_value), hp.max_value)
