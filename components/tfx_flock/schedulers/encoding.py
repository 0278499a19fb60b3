"""A keras-tuner space as the unit cube, and its points as rows of numbers for a model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from keras_tuner.engine import hyperparameters as hp_types
from keras_tuner.engine.hyperparameters import HyperParameter

from tfx_flock import jsonable
from tfx_flock.jsonable import Json
from tfx_flock.schedulers import space
from tfx_flock.search.space import Values

Array: TypeAlias = np.ndarray

_INACTIVE = -0.5
_MAX_LEVELS = 256


class Cube:
    """A space as the unit cube. Each hyperparameter is one axis, on the scale that it is sampled on."""

    def __init__(self, hps: Sequence[HyperParameter]) -> None:
        self.hps = list(hps)
        self._axes = [_Axis(hp) for hp in hps]

    def values(self, point: Array) -> Values:
        return jsonable.plain(space.walk(self.hps, lambda position, _: self._axes[position].value(point[position])))

    def point(self, values: Values) -> list[float]:
        """A trial takes the default of a hyperparameter that it was not given."""
        filled = space.walk(self.hps, lambda _, hp: values.get(hp.name, hp.default))
        return [
            axis.place(filled[axis.hp.name] if space.is_active(axis.hp, filled) else axis.hp.default)
            for axis in self._axes
        ]

    def features(self, points: Array) -> Array:
        """The same for all points with the same values. A category gets a column for each choice."""
        columns = []
        chosen: dict[str, Array] = {}
        for axis, places in zip(self._axes, points.T, strict=True):
            is_active = np.ones(len(points), bool)
            for condition in axis.hp.conditions:
                is_active &= np.isin(
                    chosen.get(condition.name, np.full(len(points), None)), np.array(condition.values, object)
                )
            levels = np.minimum((places * len(axis.levels)).astype(int), len(axis.levels) - 1)
            chosen[axis.hp.name] = np.where(is_active, axis.levels[levels], chosen.get(axis.hp.name))
            if axis.is_category:
                columns += [is_active & (levels == level) for level in range(len(axis.levels))]
            else:
                columns.append(np.where(is_active, places if axis.is_fine else axis.places[levels], _INACTIVE))
        return np.column_stack(columns).astype(np.float32)


class _Axis:
    """One hyperparameter as numbers from 0 to 1."""

    def __init__(self, hp: HyperParameter) -> None:
        self.hp = hp
        is_number = isinstance(hp, hp_types.Int | hp_types.Float)
        self._options = None if is_number else list(space.every_value(hp))
        if self._options and getattr(hp, "ordered", False):
            self._options.sort()
        self.is_category = not (is_number or getattr(hp, "ordered", False)) and len(self._options or ()) > 2
        self.is_fine = space.is_continuous(hp)
        count = len(self._options) if self._options else _MAX_LEVELS
        self.levels = np.array([self.value((level + 0.5) / count) for level in range(count)], object)
        self.places = np.array([self.place(value) for value in self.levels])

    def value(self, place: float) -> Json:
        place = min(max(float(place), 0.0), math.nextafter(1, 0))
        value: Json = self._options[int(place * len(self._options))] if self._options else self.hp.prob_to_value(place)
        return value

    def place(self, value: Json) -> float:
        if self._options:
            return (self._options.index(value) + 0.5) / len(self._options) if value in self._options else 0.5
        try:
            return min(max(float(self.hp.value_to_prob(value)), 0.0), 1.0)
        except (ArithmeticError, TypeError, ValueError):  # A range of one value, or one that a trial has changed.
            return 0.5
