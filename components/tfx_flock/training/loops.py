"""Checkpoints for a custom training loop."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import keras


class LoopCheckpoints(Protocol):
    """What keeps the checkpoints of custom loops."""

    def save_loop(self, model: keras.Model, step: int) -> None: ...

    def restore_loop(self, model: keras.Model) -> int: ...


_checkpointers: list[LoopCheckpoints] = []


@contextlib.contextmanager
def kept_by(checkpointer: LoopCheckpoints) -> Iterator[None]:
    _checkpointers.append(checkpointer)
    try:
        yield
    finally:
        _checkpointers.pop()


def save_checkpoint(model: keras.Model, step: int) -> None:
    """Shares a Keras model's weights from a custom loop. Every worker must call it at the same step.

    `model.fit` needs no such call. Outside a Trainer this does nothing.
    """
    if int(step) != step or step < 0:
        raise ValueError(f"save_checkpoint(step={step!r}): the step must be a whole number from 0.")
    if _checkpointers:
        _checkpointers[-1].save_loop(model, int(step))


def restore_checkpoint(model: keras.Model) -> int:
    """After a restart, loads what `save_checkpoint` last saved and returns its step. Otherwise returns 0."""
    return _checkpointers[-1].restore_loop(model) if _checkpointers else 0
