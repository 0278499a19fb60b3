"""Gaps in keras-tuner's `HyperParameters`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras_tuner

_RETRIEVE = keras_tuner.HyperParameters._retrieve


def keep_namesakes(fill: Callable[[Any], Any] = lambda hp: hp.random_sample()) -> None:
    """Where two conditions each declare `units`, stock code lets the inactive one delete the value."""

    def ensure_active_values(self: Any) -> None:
        for hp in self.space:
            if self.is_active(hp):
                if hp.name not in self.values:
                    self.values[hp.name] = fill(hp)
            elif not self.is_active(hp.name):
                self.values.pop(hp.name, None)

    keras_tuner.HyperParameters.ensure_active_values = ensure_active_values


@contextlib.contextmanager
def repeatable_discovery() -> Iterator[None]:
    """A tuner's constructor explores conditions with unseeded values, so each process could find another space."""
    keep_namesakes(lambda hp: hp.default)
    try:
        yield
    finally:
        keep_namesakes()


def copy_quickly() -> None:
    """The oracle copies its space for every trial, through Keras's serialiser. A definition never changes."""

    def copy(self: Any) -> Any:
        twin = keras_tuner.HyperParameters()
        twin._space, twin.values = list(self._space), dict(self.values)
        twin._hps.update((name, list(namesakes)) for name, namesakes in self._hps.items() if namesakes)
        return twin

    keras_tuner.HyperParameters.copy = copy


def on_declaration(listener: Callable[[Any], None]) -> None:
    """Shows each `hp.Int(...)` and the like as written. Stock code drops it once the name is known."""

    def retrieve(self: Any, hp: Any) -> Any:
        listener(hp)
        return _RETRIEVE(self, hp)

    keras_tuner.HyperParameters._retrieve = retrieve
