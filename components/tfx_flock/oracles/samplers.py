"""Where a trial's values come from: the user's oracle, helped where it is known to fall short."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfx_flock.compat import oracle as compat
from tfx_flock.oracles import space
from tfx_flock.search.ledger import Trial, Values


class Sampler:
    """Asks the oracle's own `populate_space`."""

    def __init__(self, oracle: Any) -> None:
        self.oracle = oracle
        self.resumed_trials = 0
        self._populate = oracle.populate_space

    def suggest(self, trial_id: str) -> Values | None:
        response = self._populate(trial_id)
        return space.plain(response.get("values") or {}) if response["status"] == "RUNNING" else None

    def impose(self, trial_id: str, values: Values) -> Values | None:
        """Starts a trial at a point chosen elsewhere."""
        return values

    def replay(self, trial_id: str, values: Values) -> bool:
        """Repeats a past suggestion for its effects. Returns whether it came out the same."""
        suggested = self.suggest(trial_id)
        return suggested is not None and suggested.items() <= values.items()

    def declared(self, trial_id: str, names: list[str]) -> None:
        """The trial has declared these hyperparameters, which it was not given."""

    def observe(self, trial: Trial, verdict: dict[str, Any]) -> None:
        """The trial has been settled."""


class Stateful(Sampler):
    """Hyperband, or the user's own oracle, which must be asked about every trial that it will see end."""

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


class Grid(Sampler):
    """The stock grid's points in the stock order, without waiting for each trial to end."""

    def __init__(self, oracle: Any) -> None:
        super().__init__(oracle)
        self._cursor: Iterator[Values] | None = None
        self._size = 0
        self._covered: set[frozenset[Any]] = set()
        self._seen = 0
        self._first_declared: dict[str, list[str]] = {}

    def suggest(self, trial_id: str) -> Values | None:
        return self._next_uncovered(_default_first)

    def replay(self, trial_id: str, values: Values) -> bool:
        return True  # What is left to try follows from the trials alone.

    def declared(self, trial_id: str, names: list[str]) -> None:
        for name in names:
            self._first_declared.setdefault(name, []).append(trial_id)
            self._cursor = None

    def _next_uncovered(self, options: Callable[[Any], list[Any]]) -> Values | None:
        hps = self._catch_up()
        if self._cursor is None:
            lists = [options(hp) for hp in hps]
            self._cursor = _points(hps, lists, self._births(hps, lists), {}, ())
        return next((point for point in self._cursor if _departures(hps, point) not in self._covered), None)

    def _catch_up(self) -> list[Any]:
        """Notes the trials that have started since the last call, and returns the space."""
        hps = list(self.oracle.hyperparameters.space)
        if len(hps) != self._size:
            self._size, self._covered, self._seen, self._cursor = len(hps), set(), 0, None
        for trial_id in self.oracle.start_order[self._seen :]:
            self._covered.add(_departures(hps, self.oracle.trials[trial_id].hyperparameters.values))
            self._seen += 1
        return hps

    def _births(self, hps: list[Any], lists: list[list[Any]]) -> dict[int, tuple[int, ...]]:
        """For each late hyperparameter, the place in the grid from which a serial search would vary it."""

        def place(trial_id: str, before: int) -> tuple[int, ...]:
            values = self.oracle.trials[trial_id].hyperparameters.values
            pairs = zip(hps[:before], lists, strict=False)
            return tuple(
                options.index(values[hp.name]) if space.is_active(hp, values) and values.get(hp.name) in options else 0
                for hp, options in pairs
            )

        return {
            position: min(place(trial_id, position) for trial_id in self._first_declared[hp.name])
            for position, hp in enumerate(hps)
            if hp.name in self._first_declared
        }


class Distinct(Grid):
    """A sampler that may repeat itself, or give up early. This never tries a point twice, or leaves one out."""

    def declared(self, trial_id: str, names: list[str]) -> None:
        """Its points vary a hyperparameter everywhere."""

    def untried(self, values: Values | None) -> Values | None:
        """`values` if they are new, or else a new point near them. None once there is no other."""
        hps = self._catch_up()
        chance = random.Random(f"{self.oracle.seed} {len(self.oracle.trials)}")
        reaches = (0.01 * 1.05**attempt for attempt in range(100 if values is not None else 0))
        nearby = (_nudged(hps, values or {}, reach, chance) for reach in reaches)
        for point in itertools.chain([values], nearby):
            if point is not None and _departures(hps, point) not in self._covered:
                return point
        if any(map(space.is_continuous, hps)):
            return None
        return self._next_uncovered(lambda hp: list(space.every_value(hp)))


class Random(Distinct):
    """Stock random search gives up after 20 repeats in a row."""

    def suggest(self, trial_id: str) -> Values | None:
        values = Sampler.suggest(self, trial_id)
        return self.untried(None) if values is None else values

    def replay(self, trial_id: str, values: Values) -> bool:
        Sampler.suggest(self, trial_id)
        return True


class Bayesian(Distinct):
    def suggest(self, trial_id: str) -> Values | None:
        return self.untried(Sampler.suggest(self, trial_id))

    def replay(self, trial_id: str, values: Values) -> bool:
        if not compat.skip_bayesian_suggestion(self.oracle):
            Sampler.suggest(self, trial_id)
        return True


def _nudged(hps: list[Any], values: Values, reach: float, chance: random.Random) -> Values:
    def choose(_position: int, hp: Any) -> Any:
        was_active = hp.name in values and space.is_active(hp, values)
        centre = hp.value_to_prob(values[hp.name]) if was_active else chance.random()
        return hp.prob_to_value(min(max(chance.gauss(centre, reach), 0.0), 1 - 1e-9))

    return space.plain(space.walk(hps, choose))  # type: ignore[no-any-return]


def _default_first(hp: Any) -> list[Any]:
    values = map(int, hp.values) if isinstance(hp, space.hp_types.Int) else hp.values
    return list(dict.fromkeys([hp.default, *values]))


def _departures(hps: list[Any], values: Values) -> frozenset[Any]:
    """Identifies a point across growth of the space: a trial uses the default of what it was not given."""
    point = space.walk(hps, lambda _, hp: values.get(hp.name, hp.default))
    return frozenset(
        (hp.name, point[hp.name]) for hp in hps if space.is_active(hp, point) and point[hp.name] != hp.default
    )


def _points(
    hps: list[Any],
    lists: list[list[Any]],
    births: dict[int, tuple[int, ...]],
    values: Values,
    place: tuple[int, ...],
) -> Iterator[Values]:
    position = len(place)
    if position == len(hps):
        yield values
        return
    hp = hps[position]
    if hp.name in values or not space.is_active(hp, values):
        yield from _points(hps, lists, births, values, (*place, 0))
        return
    options = lists[position] if place >= births.get(position, ()) else lists[position][:1]
    for index, value in enumerate(options):
        yield from _points(hps, lists, births, {**values, hp.name: value}, (*place, index))
