"""A place in a store: whole-object write, read, list and delete, with outages waited out."""

from __future__ import annotations

import contextlib
import glob
import io
import json
import os
import shutil
import socket
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, TypeVar

import tenacity

from tfx_flock.processes import activity
from tfx_flock.storage.ranges import RangeReader
from tfx_flock.storage.stores import disk, table
from tfx_flock.storage.stores.base import Entry, NoCredentials, StorageError, Store, Unavailable

_T = TypeVar("_T")

OUTAGE_SECONDS = 1800.0
BRIEF_SECONDS = 20.0
"""For a person at a terminal, and for a process that is failing already."""
FIRST_ANSWER_SECONDS = 45.0
"""For a host name or credentials that have never worked. With its last delay, that is within a minute."""
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 10.0
_TRIES_BETWEEN_WARNINGS = 6
_have_answered: set[str] = set()
"""The schemes whose stores have, in this process or before it was forked."""


def is_local(uri: str) -> bool:
    return not table.scheme_of(uri)


@dataclass(frozen=True)
class Location:
    """The URI of an object, or of a prefix that objects share.

    Every method raises StorageError if the store refuses, and Unavailable once `patience` seconds have passed.
    """

    uri: str
    patience: float = field(default=OUTAGE_SECONDS, compare=False, repr=False)

    @classmethod
    def of(cls, uri: str | os.PathLike[str], patience: float = OUTAGE_SECONDS) -> Location:
        """Makes a local path absolute, so that it means the same in every process."""
        text = os.fspath(uri)
        if is_local(text):
            return cls(os.path.abspath(os.path.expanduser(text.removeprefix("file://"))), patience)
        return cls(text.rstrip("/"), patience)

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self.uri}/{name}", self.patience)

    def __str__(self) -> str:
        return self.uri

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return Location(self.uri.rpartition("/")[0], self.patience)

    @property
    def is_local(self) -> bool:
        """Whether it is a path, which may be on a mount."""
        return is_local(self.uri)

    @property
    def is_nearby(self) -> bool:
        """Whether it is on a disk of this machine, where a request costs nothing."""
        return self.is_local and not disk.is_mounted(self.uri)

    def within(self, seconds: float) -> Location:
        """The same place, with another patience. With 0, each call is tried once."""
        return replace(self, patience=seconds)

    def write(self, data: bytes, *, durable: bool = False, private: bool = False) -> None:
        """Readers see all of `data` or none. With `durable`, it also survives a power cut."""
        self.attempt(lambda store: store.write(self.uri, data, durable, private))

    def take(self, source: Path, *, durable: bool = False) -> None:
        """As `upload`. The file is gone afterwards."""
        self.attempt(lambda store: store.upload(self.uri, source, durable, may_move=True))
        source.unlink(missing_ok=True)

    def upload(self, source: Path) -> None:
        """As `write`, from a file that need not fit into memory."""
        self.attempt(lambda store: store.upload(self.uri, source, durable=False, may_move=False))

    def download(self, target: Path) -> None:
        """Raises FileNotFoundError if there is no such object. After any failure, `target` is empty."""
        try:
            with disk.explained("write", target):
                self.attempt(lambda store: store.download(self.uri, target))
        except BaseException:
            with contextlib.suppress(OSError):
                os.truncate(target, 0)
            raise

    def read(self) -> bytes:
        """Raises FileNotFoundError if there is no such object."""
        return self.attempt(lambda store: store.read(self.uri))

    def tail(self, count: int) -> bytes:
        """The last `count` bytes, without fetching the rest."""

        def fetch(store: Store) -> bytes:
            size = store.size(self.uri)
            return store.read_range(self.uri, max(0, size - count), size) if size else b""

        return self.attempt(fetch)

    def read_from(self, start: int, size: int) -> bytes:
        """The rest of an object whose size is known."""
        return self.attempt(lambda store: store.read_range(self.uri, start, size)) if start < size else b""

    def open(self) -> IO[bytes]:
        """A stream, for objects too large to read whole."""

        def fetch(start: int, stop: int) -> bytes:
            return self.attempt(lambda store: store.read_range(self.uri, start, stop))

        own = self.attempt(lambda store: store.stream(self.uri))
        return io.BufferedReader(RangeReader(fetch, self.size())) if own is None else own

    def size(self) -> int:
        return self.attempt(lambda store: store.size(self.uri))

    def write_json(self, value: object, *, private: bool = False) -> None:
        self.write(json.dumps(value).encode(), private=private)

    def read_json(self) -> object:
        return json.loads(self.read())

    def names(self) -> list[str]:
        """The entries directly under this prefix, sorted. Empty only if there are none."""
        return sorted(self.attempt(lambda store: store.names(self.uri)))

    def is_directory(self) -> bool:
        return self.attempt(lambda store: store.is_directory(self.uri))

    def walk(self) -> list[Entry]:
        return sorted(self.attempt(lambda store: store.walk(self.uri)), key=lambda entry: entry.name.split("/"))

    def files(self) -> Iterator[Location]:
        """Every object under this prefix, at any depth, but for the markers of folders."""
        return (self / entry.name for entry in self.walk() if not entry.is_folder)

    def delete(self) -> None:
        """Deletes one object, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            self.attempt(lambda store: store.delete(self.uri))

    def delete_partials(self) -> None:
        """Deletes what interrupted writes of this object have left beside it."""
        if self.is_local:
            for partial in Path(self.parent.uri).glob(f"{glob.escape(self.name)}.*{disk.PARTIAL}"):
                partial.unlink(missing_ok=True)

    def clear(self, keep: Collection[str] = ()) -> None:
        """Deletes everything under this prefix, but for the paths in `keep`, which are relative to it."""
        if not self.is_local:
            for entry in reversed(self.walk()):
                if not any(path == entry.name or (entry.is_folder and path.startswith(entry.name)) for path in keep):
                    (self / entry.name).delete()
            return
        for name in self.names():
            child, kept = self / name, [path.partition("/")[2] for path in keep if path.partition("/")[0] == name]
            if kept:
                child.clear(kept)
            elif child.is_directory() and not os.path.islink(child.uri):
                shutil.rmtree(child.uri)
            else:
                child.delete()

    def erase(self) -> None:
        """Deletes this object or folder, with all that is in it."""
        if self.is_local and self.is_directory():
            shutil.rmtree(self.uri)
        elif self.is_local:
            self.delete()
        else:
            self.clear()

    def attempt(self, operation: Callable[[Store], _T]) -> _T:
        """Calls `operation` until it does not raise Unavailable."""
        store = table.store_of(self.uri)
        if self.is_nearby or not self.patience:
            return self._try(operation, store)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unavailable),
            wait=tenacity.wait_exponential_jitter(_FIRST_DELAY, _LONGEST_DELAY, jitter=_FIRST_DELAY),
            stop=self._is_in_vain,
            before_sleep=self._warn,
        )
        try:
            with activity.resting():
                return retrying(lambda: self._try(operation, store))
        except tenacity.RetryError as error:
            cause = error.last_attempt.exception()
            if advice := self._doubt(cause):
                raise StorageError(f"{cause} {advice}") from None
            raise Unavailable(f"{cause} It was tried for {self.patience:g} s.") from None

    def _try(self, operation: Callable[[Store], _T], store: Store) -> _T:
        try:
            answer = operation(store)
        except FileNotFoundError:
            _have_answered.add(table.scheme_of(self.uri))
            raise
        _have_answered.add(table.scheme_of(self.uri))
        return answer

    def _doubt(self, error: BaseException | None) -> str | None:
        """Why this is more likely a mistake than an outage, for a store that has never answered."""
        while error and table.scheme_of(self.uri) not in _have_answered:
            if isinstance(error, socket.gaierror):
                return "The host name does not resolve. Check the store's endpoint, such as AWS_ENDPOINT_URL."
            if isinstance(error, NoCredentials):
                return "The machine's credential server has not given any either."
            error = error.__cause__ or error.__context__
        return None

    def _patience_with(self, state: tenacity.RetryCallState) -> float:
        is_doubtful = state.outcome and self._doubt(state.outcome.exception())
        return min(self.patience, FIRST_ANSWER_SECONDS) if is_doubtful else self.patience

    def _is_in_vain(self, state: tenacity.RetryCallState) -> bool:
        return (state.seconds_since_start or 0) >= self._patience_with(state)

    def _warn(self, state: tenacity.RetryCallState) -> None:
        """Not through logging, whose warnings are sent to this very store."""
        if state.outcome and state.attempt_number % _TRIES_BETWEEN_WARNINGS == 0:
            left = self._patience_with(state) - (state.seconds_since_start or 0)
            with contextlib.suppress(OSError):
                print(
                    f"WARNING: {state.outcome.exception()} Trying for {left:.0f} s more.", file=sys.stderr, flush=True
                )
