"""A folder on this machine, or on a mount."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import psutil

from tfx_flock.storage.stores.base import Entry, StorageError, Unavailable, walk_folders

PARTIAL = ".partial"
_NETWORK_TYPES = re.compile(
    r"nfs\d?|cifs|smb\w*|ceph|lustre|gpfs|beegfs|glusterfs|wekafs|fuse(\.(?!fuse-overlayfs).+)?"
)
_FULL = (errno.ENOSPC, errno.EDQUOT)
_MAY_PASS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.ECONNABORTED)


def is_mounted(path: str) -> bool:
    """Whether each use of it is a request to a server, as under Vertex AI's /gcs/."""
    return next((is_far for point, is_far in _mounts() if f"{path}/".startswith(point)), False)


@functools.cache
def _mounts() -> list[tuple[str, bool]]:
    """The deepest first."""
    found = psutil.disk_partitions(all=True)
    kinds = {f"{each.mountpoint.rstrip('/')}/": bool(_NETWORK_TYPES.fullmatch(each.fstype)) for each in found}
    return sorted({**kinds, "/gcs/": True}.items(), reverse=True)


@contextlib.contextmanager
def explained(verb: str, path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"Could not {verb} {path}: {error.strerror}."
        if error.errno in _FULL:
            raise StorageError(f"{problem} The disk is full: free some space, or use a larger one.") from error
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise StorageError(f"{problem} User {os.getuid()} needs the right to {verb} there.") from error
        if error.errno in _MAY_PASS and is_mounted(str(path)):
            raise Unavailable(problem) from error
        raise


class Disk:
    """The store for local and mounted paths."""

    def write(self, uri: str, data: bytes, durable: bool, private: bool) -> None:
        opener = functools.partial(os.open, mode=0o600 if private else 0o666)
        with replacing(uri, durable) as partial, open(partial, "wb", opener=opener) as file:
            file.write(data)

    def upload(self, uri: str, source: Path, durable: bool, may_move: bool) -> None:
        with replacing(uri, durable) as partial:
            if may_move and not is_mounted(uri):  # A second try needs the source.
                shutil.move(source, partial, shutil.copyfile)
            else:
                shutil.copyfile(source, partial)

    def download(self, uri: str, target: Path) -> None:
        with explained(f"copy to {target} from", uri):
            shutil.copyfile(uri, target)

    def read(self, uri: str) -> bytes:
        with explained("read", uri), open(uri, "rb") as file:
            return file.read()

    def read_range(self, uri: str, start: int, stop: int) -> bytes:
        with explained("read", uri), open(uri, "rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def stream(self, uri: str) -> IO[bytes]:
        with explained("read", uri):
            return open(uri, "rb")

    def size(self, uri: str) -> int:
        with explained("read", uri):
            return os.path.getsize(uri)

    def names(self, uri: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), explained("list", uri):
            return [name for name in os.listdir(uri) if not name.endswith(PARTIAL)]
        return []

    def is_directory(self, uri: str) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), explained("list", uri):
            return Path(uri).is_dir()
        return False

    def walk(self, uri: str) -> list[Entry]:
        return walk_folders(self, uri)

    def delete(self, uri: str) -> None:
        with explained("delete", uri):
            os.remove(uri)


@contextlib.contextmanager
def replacing(path: str, durable: bool) -> Iterator[str]:
    """Gives a path to write, which then takes the place of `path`."""
    folder = os.path.dirname(path)
    partial = f"{path}.{os.getpid()}-{threading.get_ident()}{PARTIAL}"
    with explained("write", path):
        if not os.path.isdir(folder):
            os.makedirs(folder, exist_ok=True)
            if durable:
                _sync_folder(os.path.dirname(folder))
        try:
            yield partial
            if durable:
                with open(partial, "ab") as file:
                    os.fsync(file.fileno())
            os.replace(partial, path)
        except BaseException:
            Path(partial).unlink(missing_ok=True)
            raise
        if durable:
            _sync_folder(folder)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network and FUSE filesystems refuse to sync a directory.
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
