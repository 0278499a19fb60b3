"""`s3://` and `minio://` for TFX's `fileio`, which ExampleGen's driver, the Pusher and custom components use."""

from __future__ import annotations

import contextlib
import fnmatch
import io
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, ClassVar, cast

from tfx.dsl.io import filesystem, filesystem_registry

from tfx_flock.storage.location import Location
from tfx_flock.storage.stores.s3 import S3

_BEFORE_TENSORFLOWS = 9


def register() -> None:
    filesystem_registry.DEFAULT_FILESYSTEM_REGISTRY.register(Buckets, _BEFORE_TENSORFLOWS)


@dataclass(frozen=True)
class _Stat:
    """What TFX's `stat` gives for an object."""

    length: int = 0
    mtime_nsec: int = 0
    is_directory: bool = True


class _Upload(io.BytesIO):
    """A file in memory that becomes an object when it is closed."""

    def __init__(self, target: Location) -> None:
        super().__init__()
        self._target = target

    def close(self) -> None:
        if not self.closed:
            self._target.write(self.getvalue())
        super().close()


class Buckets(filesystem.Filesystem):  # type: ignore[misc]
    """The TFX filesystem for S3-compatible stores."""

    SUPPORTED_SCHEMES: ClassVar = ["s3://", "minio://"]

    @staticmethod
    def open(name: str, mode: str = "r") -> IO[bytes] | IO[str]:
        place = Location.of(name)
        with _as_tfx_says():
            stream = place.open() if "r" in mode else _Upload(place)
        if "a" in mode and _is_file(place):
            stream.write(place.read())
        return stream if "b" in mode else io.TextIOWrapper(stream, "utf-8")

    @staticmethod
    def copy(src: str, dst: str, overwrite: bool = False) -> None:
        if not overwrite and _is_file(Location.of(dst)):
            raise FileExistsError(dst)
        with _as_tfx_says(), tempfile.NamedTemporaryFile() as file:
            Location.of(src).download(Path(file.name))
            Location.of(dst).upload(Path(file.name))

    @staticmethod
    def rename(src: str, dst: str, overwrite: bool = False) -> None:
        for file in [file.uri for file in Location.of(src).files()] or [src]:
            Buckets.copy(file, dst.rstrip("/") + file.removeprefix(src.rstrip("/")), overwrite)
            Location.of(file).delete()

    @staticmethod
    def exists(path: str) -> bool:
        return Buckets.isdir(path) or _is_file(Location.of(path))

    @staticmethod
    def isdir(path: str) -> bool:
        return Location.of(path).is_directory()

    @staticmethod
    def listdir(path: str) -> list[str]:
        return Location.of(path).names()

    @staticmethod
    def glob(pattern: str) -> list[str]:
        """One level at a time, so that a pattern for the latest span does not list every span's files."""
        fixed = re.split(r"[*?\[]", pattern)[0]
        if fixed == pattern:
            return [pattern] if Buckets.exists(pattern) else []
        top = fixed.rpartition("/")[0]
        found = [Location.of(top)]
        for part in filter(None, pattern.removeprefix(top).split("/")):
            found = [place / name for place in found for name in place.names() if fnmatch.fnmatchcase(name, part)]
        return [place.uri for place in found]

    @staticmethod
    def walk(top: str, topdown: bool = True, onerror: object = None) -> Iterator[tuple[str, list[str], list[str]]]:
        paths = [entry.name.partition("/") for entry in Location.of(top).walk()]
        folders = list(dict.fromkeys(name for name, slash, _ in paths if slash))
        here = [(top, folders, [name for name, slash, _ in paths if not slash])] if paths else []
        yield from here if topdown else ()
        for folder in folders:
            yield from Buckets.walk(f"{top.rstrip('/')}/{folder}", topdown)
        yield from () if topdown else here

    @staticmethod
    def stat(path: str) -> _Stat:
        place = Location.of(path)
        with contextlib.suppress(FileNotFoundError):
            modified = place.attempt(lambda store: cast(S3, store).modified(place.uri))
            return _Stat(place.size(), int(modified) * 10**9, is_directory=False)
        if place.is_directory():
            return _Stat()
        raise filesystem.NotFoundError(path)

    @staticmethod
    def makedirs(path: str) -> None:
        """A folder is there once something is in it."""

    mkdir = makedirs

    @staticmethod
    def remove(path: str) -> None:
        Location.of(path).delete()

    @staticmethod
    def rmtree(path: str) -> None:
        Location.of(path).clear()


def _is_file(place: Location) -> bool:
    try:
        place.size()
    except FileNotFoundError:
        return False
    return True


@contextlib.contextmanager
def _as_tfx_says() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise filesystem.NotFoundError(str(error)) from None
