"""Where a trial's values come from: the user's oracle, helped where it is known to fall short."""

from __future__ import annotations

import json
import random
from collections.abc import Sequence

import keras_tuner
import numpy as np
from keras_tuner.engine import hyperparameters as hp_types
from keras_tuner.engine.hyperparameters import HyperParameter

from tfx_flock import jsonable
from tfx_flock.compat import oracle as compat
from tfx_flock.errors import ConfigError
from tfx_flock.jsonable import Json, JsonObject
from tfx_flock.schedulers.coverage import Coverage
from tfx_flock.search.events import Progressed, Settled, TrialStatus
from tfx_flock.search.ledger import Trial
from tfx_flock.search.space import Values

_MAX_STATE_BYTES = 2**16


class Sampler:
    """Chooses points for an `OracleScheduler`. This one asks the oracle's own `populate_space`."""

    def __init__(self, oracle: keras_tuner.Oracle) -> None:
        self.oracle = oracle
        self._populate = oracle.populate_space

    def suggest(self, trial_id: str) -> Values | None:
        response = self._populate(trial_id)
        return jsonable.plain(response.get("values") or {}) if response["status"] == "RUNNING" else None

    def impose(self, trial_id: str, values: Values) -> Values | None:
        """Starts a trial at a point chosen elsewhere."""
        return values

    def on_declared(self, trial_id: str, names: list[str]) -> None:
        """The trial has declared these hyperparameters, which it was not given."""

    def learn_from(self, earlier: Sequence[Values]) -> None:
        """All the points of an earlier search, best first."""

    def on_progress(self, progress: Progressed) -> None:
        """Quick, and safe while another call runs."""

    def on_result(self, trial: Trial, settled: Settled) -> None:
        pass

    def spent(self, trial_id: str) -> list[str]:
        """Now that this trial has ended, the trials whose files no later one can build on."""
        return []

    def changed_state(self) -> JsonObject | None:
        """What to journal, because replaying may not bring it back."""
        return None

    def before_replay(self, trials: int) -> None:
        pass

    def replay(self, trial_id: str, values: Values) -> None:
        """Repeats a past suggestion for its effects."""
        Sampler.suggest(self, trial_id)

    def after_replay(self, state: JsonObject | None) -> None:
        """`state` is the last that was journalled."""


class Stateful(Sampler):
    """The user's own oracle, which must be asked about every trial that it will see end."""

    def __init__(self, oracle: keras_tuner.Oracle) -> None:
        super().__init__(oracle)
        self._has_diverged = False
        self._journalled: str | None = None

    def suggest(self, trial_id: str) -> Values | None:
        # An oracle that draws from the global generators then replays the same.
        seed = (self.oracle.seed * 1_000_003 + len(self.oracle.trials)) % 2**32
        states = random.getstate(), np.random.get_state()  # In process, the trials draw from them too.
        random.seed(seed)
        np.random.seed(seed)
        try:
            return super().suggest(trial_id)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])

    def impose(self, trial_id: str, values: Values) -> Values | None:
        own = self.suggest(trial_id)
        if own is None or "tuner/trial_id" in own:
            return own
        return {**values, **{name: value for name, value in own.items() if name.startswith("tuner/")}}

    def changed_state(self) -> JsonObject | None:
        """What a subclass adds to `get_state`."""
        common = keras_tuner.Oracle.get_state(self.oracle)
        try:
            state = jsonable.plain({k: v for k, v in self.oracle.get_state().items() if k not in common})
        except (AttributeError, TypeError, ValueError):
            return None
        previous, self._journalled = self._journalled, json.dumps(state)
        return state if state and previous != self._journalled and len(self._journalled) <= _MAX_STATE_BYTES else None

    def replay(self, trial_id: str, values: Values) -> None:
        suggested = self.suggest(trial_id)
        self._has_diverged |= suggested is None or not suggested.items() <= values.items()

    def after_replay(self, state: JsonObject | None) -> None:
        if self._has_diverged and state:
            # This one is a setting, which may have been raised.
            kept = {name: value for name, value in state.items() if name != "hyperband_iterations"}
            self.oracle.set_state({**self.oracle.get_state(), **kept})


class Hyperband(Stateful):
    """The stock Hyperband oracle, which also says whose weights are no longer needed."""

    def __init__(self, oracle: keras_tuner.Oracle) -> None:
        super().__init__(oracle)
        self._holding: set[str] = set()

    def spent(self, trial_id: str) -> list[str]:
        self._holding.add(trial_id)
        spent = self._holding - compat.promotable(self.oracle)
        self._holding -= spent
        return sorted(spent)


class Grid(Sampler):
    """The stock grid's points in the stock order, without waiting for each trial to end."""

    def __init__(self, oracle: keras_tuner.Oracle) -> None:
        super().__init__(oracle)
        self._coverage = Coverage(oracle, _default_first)

    def suggest(self, trial_id: str) -> Values | None:
        return self._coverage.next_in_order()

    def on_declared(self, trial_id: str, names: list[str]) -> None:
        self._coverage.vary_only_from(trial_id, names)

    def on_result(self, trial: Trial, settled: Settled) -> None:
        if settled.status not in (TrialStatus.COMPLETED, TrialStatus.DIVERGED):
            self._coverage.note_cut_short(trial.id)

    def replay(self, trial_id: str, values: Values) -> None:
        """What is left to try follows from the trials alone."""


class Random(Sampler):
    """The stock random search, which gives up after 20 repeats in a row. This then takes the points that are left."""

    def __init__(self, oracle: keras_tuner.Oracle) -> None:
        super().__init__(oracle)
        self._coverage = Coverage(oracle)

    def suggest(self, trial_id: str) -> Values | None:
        values = super().suggest(trial_id)
        return self._coverage.untried(None) if values is None else values


class Bayesian(Random):
    """The stock Bayesian search, kept from choosing the same point again."""

    def suggest(self, trial_id: str) -> Values | None:
        return self._coverage.untried(Sampler.suggest(self, trial_id))

    def replay(self, trial_id: str, values: Values) -> None:
        if not compat.skip_bayesian_suggestion(self.oracle):
            super().replay(trial_id, values)


_INDEPENDENT: dict[type, type[Sampler]] = {
    keras_tuner.oracles.RandomSearchOracle: Random,
    keras_tuner.oracles.GridSearchOracle: Grid,
    keras_tuner.oracles.BayesianOptimizationOracle: Bayesian,
}


def for_oracle(oracle: keras_tuner.Oracle) -> Sampler:
    if type(oracle) is keras_tuner.oracles.HyperbandOracle:
        return Hyperband(oracle)
    return _INDEPENDENT.get(type(oracle), Stateful)(oracle)


def check_replaceable(oracle: keras_tuner.Oracle) -> None:
    if type(oracle) not in (keras_tuner.oracles.RandomSearchOracle, keras_tuner.oracles.BayesianOptimizationOracle):
        raise ConfigError(
            f"Search(sampler=...) would replace the choices of {type(oracle).__name__}, which are its "
            "whole point. Drop the sampler, or use keras_tuner.RandomSearch in tuner_fn."
        )


def has_independent_trials(oracle: keras_tuner.Oracle) -> bool:
    """Whether this is a built-in oracle whose trials never build on each other's files."""
    return type(oracle) in _INDEPENDENT


def _default_first(hp: HyperParameter) -> list[Json]:
    values = map(int, hp.values) if isinstance(hp, hp_types.Int) else hp.values
    return list(dict.fromkeys([hp.default, *values]))
