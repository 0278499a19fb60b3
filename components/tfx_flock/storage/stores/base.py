"""What a store must do. Each call is one try, and `Location` decides whether there is another."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from tfx_flock.errors import FlockError

CONNECTIONS = 10
"""That a bucket's client keeps open, and so the most threads that are worth using on one."""
CHUNK_BYTES = 8 * 2**20


class StorageError(FlockError, OSError):
    """A store's error that waiting would not mend. A missing object, and nothing else, is FileNotFoundError."""


class Unavailable(StorageError):
    """The store could not tell, and may later."""


class NoCredentials(Unavailable):
    """None were found, perhaps because the server that gives them out has failed once."""


@dataclass(frozen=True, order=True)
class Entry:
    """One object or folder in a listing."""

    name: str
    """Relative to the folder that was listed."""
    is_folder: bool = False
    size: int | None = None


class Store(Protocol):
    """The interface of a place that holds objects."""

    def write(self, uri: str, data: bytes, durable: bool, private: bool) -> None: ...

    def upload(self, uri: str, source: Path, durable: bool, may_move: bool) -> None: ...

    def download(self, uri: str, target: Path) -> None: ...

    def read(self, uri: str) -> bytes: ...

    def read_range(self, uri: str, start: int, stop: int) -> bytes:
        """The object has at least `stop` bytes, as far as the caller knows."""

    def stream(self, uri: str) -> IO[bytes] | None:
        """None if the object is to be read by ranges."""

    def size(self, uri: str) -> int: ...

    def names(self, uri: str) -> list[str]: ...

    def is_directory(self, uri: str) -> bool: ...

    def walk(self, uri: str) -> list[Entry]:
        """The objects at any depth. A folder is among them only if it is an object too, as a marker is."""

    def delete(self, uri: str) -> None: ...


def walk_folders(store: Store, uri: str) -> list[Entry]:
    """For a store that can list only one folder at a time."""
    found = []
    for name in store.names(uri):
        if store.is_directory(path := f"{uri}/{name}"):
            found += [Entry(f"{name}/{entry.name}") for entry in walk_folders(store, path)]
        else:
            found.append(Entry(name))
    return found
