"""Optuna's samplers, drawing from a keras-tuner space."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import keras_tuner
import optuna
from keras_tuner.engine import hyperparameters as hp_types
from keras_tuner.engine.hyperparameters import HyperParameter

from tfx_flock.compat import hyperparameters
from tfx_flock.errors import ConfigError
from tfx_flock.schedulers import own, space
from tfx_flock.schedulers.coverage import Coverage
from tfx_flock.schedulers.samplers import Sampler, check_replaceable
from tfx_flock.search.events import Settled, TrialStatus
from tfx_flock.search.ledger import Trial
from tfx_flock.search.space import Values

_STATES = optuna.trial.TrialState


def tpe(oracle: keras_tuner.Oracle) -> Sampler:
    return OptunaSampler(
        oracle,
        lambda seed: optuna.samplers.TPESampler(seed=seed, multivariate=True, group=True, constant_liar=True),
        is_stateless=True,
    )


def qmc(oracle: keras_tuner.Oracle) -> Sampler:
    return OptunaSampler(
        oracle, lambda seed: optuna.samplers.QMCSampler(seed=seed, scramble=True, warn_independent_sampling=False)
    )


def cmaes(oracle: keras_tuner.Oracle) -> Sampler:
    if len(space.describe_objective(oracle.objective).parts) > 1:
        raise ConfigError("Search(sampler='cmaes') takes a single objective. Use 'nsga2' or 'tpe' for several.")
    return OptunaSampler(
        oracle,
        lambda seed: optuna.samplers.CmaEsSampler(
            seed=seed, warn_independent_sampling=False, consider_pruned_trials=True
        ),
    )


def nsga2(oracle: keras_tuner.Oracle) -> Sampler:
    def make(seed: int) -> optuna.samplers.BaseSampler:
        return optuna.samplers.NSGAIISampler(
            seed=seed, population_size=max(8, int(min(250, oracle.max_trials or 250)) // 5)
        )

    return OptunaSampler(oracle, make)


def users(oracle: keras_tuner.Oracle, name: str) -> Sampler:
    return OptunaSampler(oracle, own.maker("sampler", name, optuna.samplers.BaseSampler))


class OptunaSampler(Sampler):
    """An Optuna sampler.

    `make` gives the sampler for a seed. One that `is_stateless` needs only past results to carry on.
    """

    def __init__(
        self, oracle: keras_tuner.Oracle, make: Callable[[int], optuna.samplers.BaseSampler], is_stateless: bool = False
    ) -> None:
        check_replaceable(oracle)
        super().__init__(oracle)
        self._make, self._is_stateless = make, is_stateless
        self._directions = space.describe_objective(oracle.objective).parts
        self._coverage = Coverage(oracle)
        self._study: optuna.Study | None = None
        self._running: dict[str, optuna.Trial] = {}
        self._axes: list[_Axis] = []
        self._seed_offset = 0

    def suggest(self, trial_id: str) -> Values | None:
        drawn = self._draw(trial_id)
        values = self._coverage.untried(drawn)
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

    def on_result(self, trial: Trial, settled: Settled) -> None:
        study, running = self._open(), self._running.pop(trial.id)
        if settled.status is TrialStatus.COMPLETED:
            study.tell(running, settled.score if len(self._directions) == 1 else list(settled.objectives.values()))
        elif len(self._directions) > 1:
            study.tell(running, state=_STATES.FAIL)
        else:
            # TPE ranks pruned trials by how far they got, and puts those with no report last. It would
            # ignore a failed trial, and keep proposing its neighbours.
            if settled.status is TrialStatus.PRUNED and settled.score is not None:
                running.report(settled.score, max(trial.curve, default=0))
            study.tell(running, state=_STATES.PRUNED)

    def before_replay(self, trials: int) -> None:
        # One that is not asked again must not draw its first random points a second time.
        self._seed_offset = trials if self._is_stateless else 0

    def replay(self, trial_id: str, values: Values) -> None:
        # Sampling again moves QMC along its sequence, and rebuilds the generations of CMA-ES and NSGA-II.
        if self._is_stateless or not self._draw(trial_id).items() <= values.items():
            self._withdraw(trial_id)
            self.impose(trial_id, values)

    def _draw(self, trial_id: str) -> Values:
        trial = self._running[trial_id] = self._open().ask()
        return space.walk(self.oracle.hyperparameters.space, lambda position, _: self._axes[position].draw(trial))

    def _withdraw(self, trial_id: str) -> None:
        if trial_id in self._running:
            self._open().tell(self._running.pop(trial_id), state=_STATES.FAIL)

    def _open(self) -> optuna.Study:
        """Made on first use, since a resumed search sets the oracle's seed first."""
        hps = self.oracle.hyperparameters.space
        self._axes += [_Axis(position, hps[position]) for position in range(len(self._axes), len(hps))]
        if self._study is None:
            optuna.logging.set_verbosity(optuna.logging.ERROR)
            warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
            ways = optuna.study.StudyDirection
            self._study = optuna.create_study(
                directions=[ways.MAXIMIZE if way == "max" else ways.MINIMIZE for way in self._directions.values()],
                sampler=self._make((self.oracle.seed + self._seed_offset) % 2**32),
            )
        return self._study


class _Axis:
    """One hyperparameter as an Optuna parameter. Stepped and ordered ones are sampled by rank."""

    def __init__(self, position: int, hp: HyperParameter) -> None:
        self.hp = hp
        self.key = f"{position}:{hp.name}"  # Two conditions may each declare the same name.
        self._is_numeric = isinstance(hp, hp_types.Int | hp_types.Float)
        self._is_ranked = bool(hp.step if self._is_numeric else getattr(hp, "ordered", False))
        self._is_arithmetic = self._is_numeric and self._is_ranked and hp.sampling == "linear"
        if self._is_arithmetic:
            self._count = hyperparameters.step_count(hp)
        elif self._is_ranked or not self._is_numeric:
            self._options: list[Any] = list(space.every_value(hp))
            self._options = sorted(self._options) if self._is_ranked else self._options
            self._count = len(self._options)

    def draw(self, trial: optuna.Trial) -> Any:
        hp = self.hp
        if self._is_ranked:
            rank = trial.suggest_int(self.key, 0, self._count - 1)
            return hyperparameters.step_value(hp, rank) if self._is_arithmetic else self._options[rank]
        if not self._is_numeric:
            return trial.suggest_categorical(self.key, self._options)
        suggest: Any = trial.suggest_int if isinstance(hp, hp_types.Int) else trial.suggest_float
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
