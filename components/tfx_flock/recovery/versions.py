"""The objects that a store holds for one call, and which of them a new checkpoint replaces."""

from __future__ import annotations

import secrets
from collections.abc import Collection
from pathlib import Path

from tfx_flock.recovery import archive
from tfx_flock.recovery.store import CheckpointStore

_ATTACHMENT, _SLOW_RESTART = "file-", "slow-"


class Versions:
    """One call's objects in a store.

    `CALL.N` is a checkpoint, `CALL.file-TOKEN` a large file that checkpoints share, and `CALL.slow-N` an empty mark.
    """

    def __init__(self, store: CheckpointStore, call: str, listed: Collection[str]) -> None:
        self._store, self._prefix = store, f"{call}."
        self._endings = {name.removeprefix(self._prefix) for name in listed if name.startswith(self._prefix)}
        self._last_number = max(self._numbers(), default=0)
        self._latest: set[str] = set()

    def newest_first(self) -> list[str]:
        return [f"{self._prefix}{number}" for number in sorted(self._numbers(), reverse=True)]

    def go_on_from(self, name: str, attachments: Collection[str]) -> None:
        self._latest = {name, *attachments}

    def attach(self, file: Path) -> str:
        """Takes `file` away, and returns its name."""
        return self._put(_ATTACHMENT + secrets.token_hex(8), file, is_urgent=False)

    def add(self, file: Path, attachments: Collection[str], is_progress: bool, is_last: bool) -> None:
        """Takes `file` away. What it makes useless is deleted once it has arrived."""
        self._last_number += 1
        name = f"{self._prefix}{self._last_number}"
        needed = {*attachments, *(self._latest if self._store.keeps_previous else ())}
        useless = {each for each in self._endings if not (self._prefix + each in needed or _is_mark(each))}
        self._store.put(name, file, [self._prefix + each for each in useless], is_progress, is_urgent=not is_last)
        self._endings = self._endings - useless | {str(self._last_number)}
        self.go_on_from(name, attachments)

    @property
    def slow_restarts(self) -> int:
        """How many restarts in a row have spent longer on finding their place in the data than on training."""
        return sum(map(_is_mark, self._endings))

    def note_slow_restart(self) -> None:
        self._put(_SLOW_RESTART + secrets.token_hex(4), archive.temporary_file(), is_urgent=True)

    def forget_slow_restarts(self) -> None:
        self._discard(set(filter(_is_mark, self._endings)))

    def discard_all(self) -> None:
        self._discard(set(self._endings))

    def _numbers(self) -> list[int]:
        return [int(ending) for ending in self._endings if ending.isdigit()]

    def _put(self, ending: str, file: Path, is_urgent: bool) -> str:
        self._store.put(self._prefix + ending, file, (), is_progress=False, is_urgent=is_urgent)
        self._endings.add(ending)
        return self._prefix + ending

    def _discard(self, endings: set[str]) -> None:
        self._endings -= endings
        for ending in endings:
            self._store.discard(self._prefix + ending)


def _is_mark(ending: str) -> bool:
    return ending.startswith(_SLOW_RESTART)
