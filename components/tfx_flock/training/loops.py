"""Checkpoints for a custom training loop."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import keras


class Keeper(Protocol):
    def save_loop(self, model: keras.Model, step: int) -> None: ...

    def restore_loop(self, model: keras.Model) -> int: ...


_keepers: list[Keeper] = []


@contextlib.contextmanager
def kept_by(keeper: Keeper) -> Iterator[None]:
    _keepers.append(keeper)
    try:
        yield
    finally:
        _keepers.pop()


def save_checkpoint(model: keras.Model, step: int) -> None:
    """Shares a Keras model's weights from a custom loop. Every worker must call it at the same step.

    `model.fit` needs no such call. Outside a Trainer this does nothing.
    """
    if int(step) != step or step < 0:
        raise ValueError(f"save_checkpoint(step={step!r}): the step must be a whole number from 0.")
    if _keepers:
        _keepers[-1].save_loop(model, int(step))


def restore_checkpoint(model: keras.Model) -> int:
    """After a restart, loads what `save_checkpoint` last saved and returns its step. Otherwise returns 0."""
    return _keepers[-1].restore_loop(model) if _keepers else 0
