"""Whether a Keras model's weights are those of an earlier moment, and whether they are NaN."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

import keras
import numpy as np

from tfx_flock.frameworks.keras.variable import Variable

_SAMPLED_VARIABLES, _SAMPLED_NUMBERS, _LARGEST_SAMPLE = 64, 2**20, 2**26


class Weights:
    """A model's variables. It does not keep the model or its optimizer alive."""

    def __init__(self, model: keras.Model) -> None:
        self._trainable = _floats(model.trainable_weights)
        self._others = _floats(model.non_trainable_weights)

    def trains_the_same_as(self, other: Weights) -> bool:
        return [id(each.given) for each in self._trainable] == [id(each.given) for each in other._trainable]

    def digest(self) -> str:
        """Of the smallest trainable variables, so that it costs little after each epoch. Empty if none is small."""
        digest, numbers = hashlib.blake2b(digest_size=8), 0
        for variable in sorted(self._trainable, key=_size)[:_SAMPLED_VARIABLES]:
            if numbers + _size(variable) > (_SAMPLED_NUMBERS if numbers else _LARGEST_SAMPLE):
                break
            digest.update(variable.read())
            numbers += _size(variable)
        return digest.hexdigest() if numbers else ""

    def not_numbers(self) -> list[str]:
        """The names of those that hold NaN. Infinity counts only where it was trained, as a mask may hold it."""
        found = [each for each in self._trainable if not all(map(math.isfinite, _extremes(each)))]
        found += [each for each in self._others if any(map(math.isnan, _extremes(each)))]
        return [str(getattr(each.given, "path", each.given.name)) for each in found]


def _floats(given: Sequence[object]) -> list[Variable]:
    variables = [Variable.of(each) for each in given if hasattr(each, "assign")]  # A lookup table is among them too.
    return [each for each in variables if each.dtype.is_floating and _size(each)]


def _size(variable: Variable) -> int:
    return math.prod(length or 0 for length in variable.given.shape)


def _extremes(variable: Variable) -> list[float]:
    """NaN passes through both, and neither needs a second copy of a large table."""
    values = np.asarray(variable.value())
    values = values if values.dtype.itemsize >= 4 else values.astype(np.float32)
    return [float(values.min()), float(values.max())]
