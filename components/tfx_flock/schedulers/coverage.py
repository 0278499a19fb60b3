"""Which points of a space have been tried, and which have not."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator

import keras_tuner
from keras_tuner.engine.hyperparameters import HyperParameter

from tfx_flock import jsonable
from tfx_flock.jsonable import Json
from tfx_flock.schedulers import space
from tfx_flock.search.space import Values

Options = Callable[[HyperParameter], list[Json]]
_Point = frozenset[tuple[str, Json]]
_NUDGES = 100


class Coverage:
    """The points that `oracle` has tried. `options` gives each hyperparameter's values, in the order to try them."""

    def __init__(self, oracle: keras_tuner.Oracle, options: Options = lambda hp: list(space.every_value(hp))) -> None:
        self._oracle, self._options = oracle, options
        self._cursor: Iterator[Values] | None = None
        self._size = self._seen = 0
        self._tried: set[_Point] = set()
        self._first_declared: dict[str, list[str]] = {}
        self._cut_short: list[str] = []
        self._is_varied_from_start = False

    def vary_only_from(self, trial_id: str, names: list[str]) -> None:
        """A serial grid varies a hyperparameter that a trial declares only from that trial's place on."""
        for name in names:
            self._first_declared.setdefault(name, []).append(trial_id)
            self._cursor = None

    def note_cut_short(self, trial_id: str) -> None:
        """A trial that did not complete might have declared any of them."""
        self._cut_short.append(trial_id)
        if self._first_declared and not self._is_varied_from_start:
            self._cursor = None

    def next_in_order(self) -> Values | None:
        hps = self._catch_up()
        if self._cursor is None:
            lists = [self._options(hp) for hp in hps]
            places = self._first_places(hps, lists)
            self._is_varied_from_start = not any(map(any, places.values()))
            self._cursor = _points(hps, lists, places, {}, ())
        return next((point for point in self._cursor if _identify(hps, point) not in self._tried), None)

    def untried(self, values: Values | None) -> Values | None:
        """`values` if they are new, or else a new point near them. None once there is no other."""
        hps = self._catch_up()
        if values is not None:
            chance = random.Random(f"{self._oracle.seed} {len(self._oracle.trials)}")
            nearby = (_nudged(hps, values, 0.01 * 1.05**attempt, chance) for attempt in range(_NUDGES))
            for point in itertools.chain([values], nearby):
                if _identify(hps, point) not in self._tried:
                    return point
        return None if any(map(space.is_continuous, hps)) else self.next_in_order()

    def _catch_up(self) -> list[HyperParameter]:
        """Notes the trials that have started since the last call, and returns the space."""
        hps = list(self._oracle.hyperparameters.space)
        if len(hps) != self._size:
            self._size, self._tried, self._seen, self._cursor = len(hps), set(), 0, None
        for trial_id in self._oracle.start_order[self._seen :]:
            self._tried.add(_identify(hps, self._oracle.trials[trial_id].hyperparameters.values))
            self._seen += 1
        return hps

    def _first_places(self, hps: list[HyperParameter], lists: list[list[Json]]) -> dict[int, tuple[int, ...]]:
        """For each late hyperparameter, the place in the grid from which it is varied."""

        def place(trial_id: str, before: int) -> tuple[int, ...]:
            values = self._oracle.trials[trial_id].hyperparameters.values
            pairs = zip(hps[:before], lists, strict=False)
            return tuple(
                options.index(values[hp.name]) if space.is_active(hp, values) and values.get(hp.name) in options else 0
                for hp, options in pairs
            )

        return {
            position: min(place(trial_id, position) for trial_id in (*self._first_declared[hp.name], *self._cut_short))
            for position, hp in enumerate(hps)
            if hp.name in self._first_declared
        }


def _nudged(hps: list[HyperParameter], values: Values, reach: float, chance: random.Random) -> Values:
    def choose(_position: int, hp: HyperParameter) -> Json:
        was_active = hp.name in values and space.is_active(hp, values)
        centre = hp.value_to_prob(values[hp.name]) if was_active else chance.random()
        value: Json = hp.prob_to_value(min(max(chance.gauss(centre, reach), 0.0), 1 - 1e-9))
        return value

    return jsonable.plain(space.walk(hps, choose))


def _identify(hps: list[HyperParameter], values: Values) -> _Point:
    """By its departures from the defaults, which holds as the space grows: a trial defaults what it was not given."""
    point = space.walk(hps, lambda _, hp: values.get(hp.name, hp.default))
    return frozenset(
        (hp.name, point[hp.name]) for hp in hps if space.is_active(hp, point) and point[hp.name] != hp.default
    )


def _points(
    hps: list[HyperParameter],
    lists: list[list[Json]],
    first_places: dict[int, tuple[int, ...]],
    values: Values,
    place: tuple[int, ...],
) -> Iterator[Values]:
    position = len(place)
    if position == len(hps):
        yield values
        return
    hp = hps[position]
    if hp.name in values or not space.is_active(hp, values):
        yield from _points(hps, lists, first_places, values, (*place, 0))
        return
    options = lists[position] if place >= first_places.get(position, ()) else lists[position][:1]
    for index, value in enumerate(options):
        yield from _points(hps, lists, first_places, {**values, hp.name: value}, (*place, index))
