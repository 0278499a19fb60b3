"""Search spaces and their points, between keras-tuner's objects and JSON."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras_tuner

from tfx_flock.search.ledger import Space, Values

hp_types = keras_tuner.engine.hyperparameters


def plain(value: Any) -> Any:
    """A copy that holds only JSON's types. NumPy scalars become the Python numbers they equal."""
    return json.loads(json.dumps(value, default=lambda number: number.tolist()))


def to_entries(space: Iterable[Any]) -> Space:
    return [{"class_name": type(hp).__name__, "config": plain(hp.get_config())} for hp in space]


def from_entries(entries: Space) -> list[Any]:
    return list(keras_tuner.HyperParameters.from_config({"space": copy.deepcopy(entries), "values": {}}).space)


def container(space: Iterable[Any], values: Values) -> Any:
    hyperparameters = keras_tuner.HyperParameters()
    hyperparameters.merge(list(space))
    hyperparameters.values = dict(values)
    return hyperparameters


def is_active(hp: Any, values: Values) -> bool:
    return all(condition.is_active(values) for condition in hp.conditions)


def walk(space: Iterable[Any], choose: Callable[[int, Any], Any]) -> Values:
    """A point, from a choice for each hyperparameter that the earlier choices make active."""
    values: Values = {}
    for position, hp in enumerate(space):
        if hp.name not in values and is_active(hp, values):
            values[hp.name] = choose(position, hp)
    return values


def is_continuous(hp: Any) -> bool:
    return isinstance(hp, hp_types.Float) and hp.step is None and hp.min_value < hp.max_value


def every_value(hp: Any) -> Iterable[Any]:
    if isinstance(hp, hp_types.Int) and hp.step is None:
        return range(hp.min_value, hp.max_value + 1)
    return map(int, hp.values) if isinstance(hp, hp_types.Int) else list(hp.values)


def fit_into(space: Iterable[Any], point: Mapping[str, Any]) -> Values | None:
    """`point` as a point of this space, with defaults for what it lacks. None if a value lies outside."""
    outside = []

    def choose(_position: int, hp: Any) -> Any:
        if hp.name not in point or isinstance(hp, hp_types.Fixed):
            return hp.default
        value = _member(hp, point[hp.name])
        if value is None:
            outside.append(hp.name)
        return value

    values = walk(space, choose)
    return None if outside else values


def _member(hp: Any, value: Any) -> Any:
    is_number = isinstance(value, int | float)
    if is_continuous(hp):
        return float(value) if is_number and hp.min_value <= value <= hp.max_value else None
    if isinstance(hp, hp_types.Int) and hp.step in (None, 1):
        return int(value) if is_number and hp.min_value <= value <= hp.max_value and value % 1 == 0 else None
    for option in (hp.default, *every_value(hp)):
        # Stock parallel searches stored floats in single precision.
        if option == value or (is_number and isinstance(option, float) and math.isclose(option, value, rel_tol=1e-6)):
            return option
    return None
