"""The user's own points, which are tried before any others."""

from __future__ import annotations

import json
from collections.abc import Sequence

import keras_tuner
from keras_tuner.engine.hyperparameters import HyperParameter

from tfx_flock import jsonable
from tfx_flock.errors import ConfigError
from tfx_flock.schedulers import space
from tfx_flock.search.ledger import Ledger
from tfx_flock.search.space import Values, without_bookkeeping
from tfx_flock.settings.base import suggest
from tfx_flock.settings.work import Search


class FirstPoints:
    """Where the space may grow, a value with an unknown name is passed on, for the trial to declare."""

    def __init__(self, points: Sequence[Values] = (), space_may_grow: bool = False) -> None:
        self._points, self._space_may_grow = list(points), space_may_grow
        self._pending, self._tried = list(points), list[Values]()

    def check(self, oracle: keras_tuner.Oracle) -> None:
        hps = oracle.hyperparameters.space
        for point in self._points:
            if problem := self._problem(hps, point):
                raise ConfigError(f"Search(first_points=...) has {json.dumps(point)}. {problem}")

    def next_point(self, oracle: keras_tuner.Oracle) -> Values | None:
        hps = oracle.hyperparameters.space
        tried = [_filled(hps, values) for values in self._tried] if self._pending else []
        while self._pending:
            if (point := _filled(hps, self._pending[0])) not in tried:
                return point
            self._pending.pop(0)
        return None

    def on_proposed(self, oracle: keras_tuner.Oracle, values: Values, is_given: bool) -> bool:
        """Returns whether the values are one of the points."""
        hps, own = oracle.hyperparameters.space, without_bookkeeping(values)
        if self._pending:
            self._tried.append(own)
        return is_given and _filled(hps, own) in (_filled(hps, point) for point in self._points)

    def _problem(self, hps: list[HyperParameter], point: Values) -> str | None:
        names = {hp.name for hp in hps}
        if not self._space_may_grow and (unknown := [name for name in point if name not in names]):
            return f"There is no hyperparameter {unknown[0]!r}. {suggest(unknown[0], names)}"
        if outside := space.outside(hps, point):
            return f"Its value lies outside {outside[0]}. Change the value, or widen the space."
        if inactive := [name for name in point if name in names and name not in _filled(hps, point)]:
            return f"Its other values leave {inactive[0]!r} inactive. Remove it, or set what it depends on."
        return None


def of(search: Search) -> list[Values]:
    return jsonable.load(list[Values], search.first_points or [])


def untried(oracle: keras_tuner.Oracle, search: Search, ledger: Ledger) -> Values | None:
    points = FirstPoints(of(search))
    for trial in ledger.trials.values() if search.first_points else ():
        points.on_proposed(oracle, trial.values, is_given=False)
    return points.next_point(oracle)


def _filled(hps: list[HyperParameter], point: Values) -> Values:
    if (known := space.fit_into(hps, point)) is None:
        return point
    names = {hp.name for hp in hps}
    return jsonable.plain({**known, **{name: value for name, value in point.items() if name not in names}})
