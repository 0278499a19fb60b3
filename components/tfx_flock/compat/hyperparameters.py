"""Faults and gaps in keras-tuner's hyperparameters."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import keras_tuner

from tfx_flock.compat.names import Search
from tfx_flock.compat.patching import Patch, patched, together

_ROUNDING = 1e-9


def mended() -> Patch:
    return together(
        _keeping_namesakes(lambda hp: hp.random_sample()),
        Search.step_count.wrapping(_count_steps),
        Search.step_value.wrapping(_value_at),
        Search.step_position.wrapping(_locate),
    )


def repeatable_discovery() -> Patch:
    """A tuner's constructor explores conditions with unseeded values, so each process could find another space."""
    return _keeping_namesakes(lambda hp: hp.default)


def watching_declarations(listener: Callable[[Any], None]) -> Patch:
    """Shows each `hp.Int(...)` and the like as written. Stock code drops it once the name is known."""

    def retrieve(original: Any, container: Any, hp: Any) -> Any:
        value = original(container, hp)
        listener(hp)
        return value

    return Search.retrieve.wrapping(retrieve)


def step_count(hp: Any) -> int:
    """Of a stepped Int or Float, whose values may be too many to list."""
    return int(Search.step_count.of(hp)())


def step_value(hp: Any, index: int) -> Any:
    return Search.step_value.of(hp)(index)


def _keeping_namesakes(fill: Callable[[Any], Any]) -> Patch:
    """Where two conditions each declare `units`, stock code lets the inactive one delete the value."""
    return patched(keras_tuner.HyperParameters, "ensure_active_values", functools.partialmethod(_fill_active, fill))


def _fill_active(container: Any, fill: Callable[[Any], Any]) -> None:
    for hp in container.space:
        if container.is_active(hp):
            if hp.name not in container.values:
                container.values[hp.name] = fill(hp)
        elif not container.is_active(hp.name):
            container.values.pop(hp.name, None)


def _count_steps(original: Any, hp: Any) -> int:
    """Stock code floors, and 0.2 / 0.1 is just under 2, so that the maximum is never tried."""
    if hp.sampling != "linear":
        return int(original(hp))
    return int((hp.max_value - hp.min_value) / hp.step * (1 + _ROUNDING)) + 1


def _value_at(original: Any, hp: Any, index: int) -> float:
    """Rounding could otherwise pass the maximum, or give a second point beside the default."""
    value: float = original(hp, index)
    written = (hp.max_value, hp.min_value, hp.default)
    return next((float(exact) for exact in written if math.isclose(value, exact, rel_tol=_ROUNDING)), value)


def _locate(original: Any, hp: Any, value: float) -> float:
    return float(original(hp, value + hp.step * _ROUNDING if hp.sampling == "linear" else value))
