"""Points from an earlier search, to be tried before any others."""

from __future__ import annotations

import json
from collections.abc import Sequence

import keras_tuner

from tfx_flock import jsonable
from tfx_flock.schedulers import space
from tfx_flock.search.space import Values, without_bookkeeping

_RESULT_COLUMNS = {"trial_id", "score"}
"""In a point beside its values, unless hyperparameters of these names replaced them."""


class WarmStart:
    """The points of an earlier search.

    Of `points`, best first, the first `count` that fit the space. `pruned` follow them, and are only learnt from.
    """

    def __init__(
        self, points: Sequence[Values] = (), count: int = 0, space_may_grow: bool = False, pruned: Sequence[Values] = ()
    ) -> None:
        self._points, self._left, self.space_may_grow = list(points), count, space_may_grow
        self.ranked = [*points, *pruned]
        self._winner = points[0] if points else None
        self._tried: set[str] = set()

    def next_point(self, oracle: keras_tuner.Oracle) -> Values | None:
        hps = oracle.hyperparameters.space
        names = {hp.name for hp in hps}
        while self._points and self._left > 0:
            if self.space_may_grow and not oracle.trials and set(self._points[0]) - names - _RESULT_COLUMNS:
                return None  # The first trial may declare the rest.
            point = space.fit_into(hps, self._points[0]) if names & set(self._points[0]) else None
            if point is not None and _key(point) not in self._tried:
                return point
            self._points.pop(0)
        return None

    def is_winner(self, oracle: keras_tuner.Oracle, values: Values) -> bool:
        """Whether these are the values that won the earlier search."""
        if self._winner is None or not (hps := oracle.hyperparameters.space):
            return False
        if len(oracle.trials) == 1 and self.space_may_grow and set(self._winner) - set(values) - _RESULT_COLUMNS:
            return False
        if (point := space.fit_into(hps, self._winner)) is not None and _key(point) != _key(values):
            return False
        self._winner = None
        return point is not None

    def on_proposed(self, values: Values, is_warm: bool) -> None:
        self._left -= is_warm
        if self._points and self._left > 0:
            self._tried.add(_key(values))


def _key(values: Values) -> str:
    return json.dumps(without_bookkeeping(jsonable.plain(values)), sort_keys=True)
