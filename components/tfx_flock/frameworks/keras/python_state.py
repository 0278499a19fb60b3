"""The changes that training makes to the Python values that a callback or a model can reach."""

from __future__ import annotations

import contextlib
import random
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import numpy as np
import tensorflow as tf

from tfx_flock.frameworks.keras import reachable, values
from tfx_flock.frameworks.keras.reachable import Kind, Reach, Slot
from tfx_flock.frameworks.torch import tensors
from tfx_flock.jsonable import Json
from tfx_flock.recovery.checkpoint import Change

_Key = tuple[str, str]


class PythonState:
    """What `find` reaches, beside how that was when this was made. What does not change is never saved."""

    def __init__(self, find: Callable[[], Reach]) -> None:
        self._find, self.first = find, find()
        self._marks = {key: _mark(slot) for key, slot in self.first.slots.items()}

    def compare(self) -> Comparison:
        now = self._find()
        changed = {key: slot for key, slot in now.slots.items() if self._has_changed(key, slot)}
        gone = [
            key for key, slot in self.first.slots.items() if key not in now.slots and slot.kind is not Kind.STATELESS
        ]
        return Comparison(self.first, now, changed, gone)

    def restore(self, changes: Iterable[Change], get: values.Get) -> list[str]:
        """Also undoes every other change to a small value. Returns the names of those that have no place here."""
        comparison, saved, missing = self.compare(), {(each.scope, each.key): each for each in changes}, []
        for key in comparison.changed.keys() & self._marks.keys() - saved.keys():
            first = self.first.slots[key]
            if first.kind in (Kind.PLAIN, Kind.STATEFUL) and first.scope.put:
                with contextlib.suppress(_NotKept):
                    is_same = comparison.changed[key].value is first.value
                    _set(comparison.now, key, values.decode(self._marks[key][1], _refuse), is_same)
        for key, change in saved.items():
            if key[0] in comparison.now.scopes:
                _set(comparison.now, key, values.decode(change.value, get), change.is_in_place)
            else:
                missing.append(".".join(key))
        return missing

    def _has_changed(self, key: _Key, slot: Slot) -> bool:
        if slot.kind is Kind.STATELESS:
            return False
        if isinstance(slot.value, tf.data.Iterator):  # Nothing shows whether it has been read.
            return True
        return key not in self._marks or self._marks[key][0] != _mark(slot)[0]


class Comparison:
    """The differences between two looks at the same values."""

    def __init__(self, first: Reach, now: Reach, changed: dict[_Key, Slot], gone: list[_Key]) -> None:
        self._first, self.now, self.changed, self._gone = first, now, changed, gone

    def unsavable(self) -> list[str]:
        """The names of the changes that could not be made again."""
        keys = [key for key in self.changed if not self._can_save(key)] + self._gone
        names = [".".join(key) for key in keys]
        return names if self.now.is_whole else [f"more than {reachable.MAX_SCOPES} objects", *names]

    def shared_with(self, other: Reach) -> list[str]:
        """The names of the changes to what `other` reaches too."""
        places = {slot.scope.place(key) for (_, key), slot in other.slots.items()} - {None}
        objects = {id(slot.value) for slot in other.slots.values()}
        return [
            ".".join(key)
            for key, slot in self.changed.items()
            if slot.scope.place(key[1]) in places or (self._is_in_place(key) and id(slot.value) in objects)
        ]

    def encode(self, put: values.Put) -> list[Change]:
        return [
            Change(*key, values.encode(_content(slot), put), self._is_in_place(key))
            for key, slot in self.changed.items()
            if self._can_save(key)
        ]

    def _is_in_place(self, key: _Key) -> bool:
        return key in self._first.slots and self._first.slots[key].value is self.changed[key].value

    def _can_save(self, key: _Key) -> bool:
        slot = self.changed[key]
        if key[0] not in self._first.scopes or slot.kind is Kind.OBJECT:
            return False
        if slot.kind is Kind.STATEFUL:
            return self._is_in_place(key) and reachable.kind_of(_content(slot)) is Kind.PLAIN
        return self._is_in_place(key) or slot.scope.put is not None


@contextlib.contextmanager
def undone(find: Callable[[], Reach]) -> Iterator[None]:
    state = PythonState(find)
    try:
        yield
    finally:
        state.restore([], _refuse)


class _NotKept(Exception):
    """The error for the first bytes of a large array, of which only a checksum is kept."""


def _refuse(_name: str) -> bytes:
    raise _NotKept


def _mark(slot: Slot) -> tuple[object, Json]:
    """What to compare it by, and as much of its value as is small."""
    if slot.kind in (Kind.PLAIN, Kind.STATEFUL):
        with contextlib.suppress(values.NotPlain):
            encoded = values.encode(_content(slot), lambda data: str(zlib.crc32(data)))
            return repr(encoded), encoded  # As text, NaN equals NaN.
        return object(), None
    # Tuples are made anew when an iterator is asked for its state. What they hold is compared anyway.
    return tuple if type(slot.value) is tuple else id(slot.value), None


def _content(slot: Slot) -> object:
    value = cast(Any, slot.value)
    if slot.kind is Kind.PLAIN:
        return value
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if isinstance(value, random.Random) else value.get_state()


def _set(reach: Reach, key: _Key, content: object, is_in_place: bool) -> None:
    slot, scope = reach.slots.get(key), reach.scopes[key[0]]
    present: Any = slot.value if slot else None
    if slot and slot.kind is Kind.STATEFUL and is_in_place:
        if isinstance(present, np.random.Generator):
            present.bit_generator.state = content
        else:
            getattr(present, "setstate" if isinstance(present, random.Random) else "set_state")(content)
    elif (value := refilled(present, content) if is_in_place else content) is not present or slot is None:
        assert scope.put, f"{'.'.join(key)} cannot be set"
        scope.put(key[1], value)


def refilled(present: object, value: object) -> object:
    """`present` with the contents of `value`, or else `value`."""
    if isinstance(present, list) and isinstance(value, list):
        present[:] = [refilled(old, new) for old, new in zip(present, value, strict=False)] + value[len(present) :]
    elif isinstance(present, tuple) and isinstance(value, tuple) and len(present) == len(value):
        parts = tuple(map(refilled, present, value))
        return present if all(old is new for old, new in zip(present, parts, strict=True)) else parts
    elif isinstance(present, dict) and isinstance(value, dict):
        items = [(key, refilled(present.get(key), item)) for key, item in value.items()]
        present.clear()
        for key, item in items:
            present[key] = item
    elif isinstance(present, set) and isinstance(value, set):
        present.clear()
        present.update(value)
    elif isinstance(present, deque) and isinstance(value, deque):
        present.clear()
        present.extend(value)
    elif isinstance(present, np.ndarray) and isinstance(value, np.ndarray) and _can_hold(present, value):
        present[...] = value
    elif tensors.is_array(present) and tensors.is_array(value):
        return tensors.refill(present, value)
    else:
        return value
    return present


def _can_hold(array: np.typing.NDArray[np.generic], value: np.typing.NDArray[np.generic]) -> bool:
    return array.flags.writeable and (array.shape, array.dtype) == (value.shape, value.dtype)
