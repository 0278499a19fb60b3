"""Moves Keras's loop over an epoch's steps on without running it, so that a replay costs nothing for each step."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tfx_flock.compat.names import Steps
from tfx_flock.compat.patching import Patch, together


@dataclass(frozen=True)
class Leap:
    """The calls of a step that may be left out. `on_made` gets their number, which is less where the epoch ends."""

    most_calls: int
    batches_in_call: int
    on_made: Callable[[int], None]


_offered: dict[int, Leap] = {}
"""By thread."""


def offer(leap: Leap | None) -> None:
    """To the loop that has made the current call."""
    _offered.pop(threading.get_ident(), None)
    if leap:
        _offered[threading.get_ident()] = leap


def install() -> Patch:
    return together(Steps.in_keras.wrapping(_in_keras), Steps.in_tf_keras.wrapping(_in_tf_keras))


def _in_keras(original: Callable[[object], Iterator[object]], epoch_iterator: object) -> Iterator[object]:
    for step in (steps := original(epoch_iterator)):
        yield step
        if leap := _offered.pop(threading.get_ident(), None):
            leap.on_made(sum(1 for _ in itertools.islice(steps, leap.most_calls)))


def _in_tf_keras(original: Callable[[object], Iterator[int]], handler: object) -> Iterator[int]:
    """Its loop reads a variable for each step, so its count is set instead."""
    for step in original(handler):
        yield step
        if leap := _offered.pop(threading.get_ident(), None):
            calls, total = leap.most_calls, Steps.total.of(handler)
            if total is not None:
                calls = max(0, min(calls, int(total - step) // leap.batches_in_call - 1))
            Steps.current.set_on(handler, step + calls * leap.batches_in_call)
            leap.on_made(calls)
