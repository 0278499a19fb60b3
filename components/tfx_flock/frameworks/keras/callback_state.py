"""What a `fit`'s callbacks have learnt, changed and written since training began."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence

import keras

from tfx_flock.frameworks.keras import callbacks, reachable, values
from tfx_flock.frameworks.keras.callback_files import CallbackFiles
from tfx_flock.frameworks.keras.python_state import Comparison, PythonState
from tfx_flock.recovery.checkpoint import CallbackPart, Change, Checkpoint, Writer

_MAX_PATH, _MAX_PATH_DEPTH = 255, 2


class CallbackState:
    """The state of one callback. Make it before `on_train_begin`. `others` are saved elsewhere, and not followed."""

    python: PythonState

    def __init__(self, name: str, callback: keras.callbacks.Callback, others: Callable[[], Sequence[object]]) -> None:
        self._name, self._callback, self._others = name, callback, others
        self._files = CallbackFiles(callback)
        self._own_files: dict[str, CallbackFiles] = {}
        self._offers_state = reachable.offers_state(callback)

    def reach(self) -> reachable.Reach:
        return reachable.Reach({self._name: reachable.scope_of(self._callback)}, self._others())

    def follow_files(self) -> None:
        """Those at the paths that it holds, or that its hooks name."""
        for (path, key), slot in () if self._files.is_known else self.reach().slots.items():
            if path.count(".") <= _MAX_PATH_DEPTH and _is_local_path(slot.value):
                name = f"{path}.{key}" if key in self._own_files else key
                self._own_files[name] = CallbackFiles(None, str(slot.value))

    def follow_values(self) -> None:
        self.python = PythonState(self.reach)

    def unsavable(self, comparison: Comparison) -> list[str]:
        """With `get_state`, it answers for all that is not plain."""
        if not self._offers_state:
            return comparison.unsavable()
        is_plain = reachable.kind_of(self._callback.get_state()) is reachable.Kind.PLAIN
        return [] if is_plain else [f"{self._name}.get_state()"]

    def save(self, comparison: Comparison, writer: Writer, outlasts_restart: Callable[[str], bool]) -> CallbackPart:
        return CallbackPart(
            files=self._files.save(writer, outlasts_restart),
            has_direction=getattr(self._callback, "monitor_op", None) is not None,
            own_files={name: files.save(writer, outlasts_restart) for name, files in self._own_files.items()},
            changes=comparison.encode(writer.put),
            state=[values.encode(self._callback.get_state(), writer.put)] if self._offers_state else None,
        )

    def restore_files(self, part: CallbackPart, checkpoint: Checkpoint, has_other_writers: bool) -> list[str]:
        """Returns those that are gone."""
        gone = self._files.restore(part.files, checkpoint, has_other_writers)
        for name, files in self._own_files.items():
            gone += files.restore(part.own_files.get(name, []), checkpoint, has_other_writers)
        return gone

    def restore_values(self, part: CallbackPart, checkpoint: Checkpoint) -> list[str]:
        """Returns those that have no place here."""
        of_version_2 = [Change(self._name, key, each, key in part.refilled) for key, each in part.attributes.items()]
        if part.has_direction:
            callbacks.choose_direction(self._callback)
        missing = self.python.restore([*of_version_2, *part.changes], checkpoint.get)
        if isinstance(part.state, list) and self._offers_state:
            self._callback.set_state(values.decode(part.state[0], checkpoint.get))
        return missing


def by_name(
    callback_list: keras.callbacks.CallbackList, model_parts: Callable[[], Sequence[object]]
) -> dict[str, CallbackState]:
    """Not by position, as only the chief may have some of them."""
    members, states, counts = callbacks.members(callback_list), {}, Counter[str]()
    for callback in (each for each in members if not isinstance(each, callbacks.PROGRESS_BARS)):
        counts[kind := type(callback).__name__] += 1
        name = kind if counts[kind] == 1 else f"{kind} {counts[kind]}"
        states[name] = CallbackState(name, callback, lambda: [*members, *model_parts()])
    return states


def _is_local_path(value: object) -> bool:
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isabs(value))
    return is_path and str(value).isprintable() and len(str(value)) < _MAX_PATH
