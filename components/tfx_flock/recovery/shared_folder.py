"""A folder on each worker's own disk, which the workers make the same whenever they are asked to."""

from __future__ import annotations

import hashlib
import mmap
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from tfx_flock.recovery.collective import Collective

FOLDER, LINK = "folder", "link "
LARGE_BYTES = 2**20
Entries = dict[str, str]
"""By path, each after its folder: FOLDER, LINK and a target, or the digest of a file."""


class SharedFolder:
    """One worker's copy."""

    def __init__(self, path: Path, workers: Collective, say: Callable[[str], None]) -> None:
        self.path, self._workers, self._say = path, workers, say
        self.entries: Entries = {}
        """What all the copies held when they were last the same."""
        self._digests: dict[tuple[str, int, int], str] = {}

    def scan(self) -> Entries:
        found = {}
        for path in sorted(self.path.rglob("*")):
            name = str(path.relative_to(self.path))
            if path.is_symlink():
                is_inside = path.resolve().is_relative_to(self.path)
                found[name] = LINK + (os.path.relpath(path.resolve(), path.parent) if is_inside else os.readlink(path))
            elif path.is_dir():
                found[name] = FOLDER
            elif path.is_file():
                found[name] = self._digest(path)
        return found

    def share(self, own: Entries) -> None:
        """Gives every worker what any has written or deleted. `own` is a scan. All must call it at the same point."""
        scans = self._workers.all_gather(dict[str, str], own)
        deleted = {name for scan in scans for name in self.entries.keys() - scan.keys()}
        written: dict[str, int] = {}
        for rank, scan in enumerate(scans):
            for name in (name for name in scan if scan[name] != self.entries.get(name)):
                if scans[written.setdefault(name, rank)][name] != scan[name]:
                    self._say(f"WARNING: workers wrote different things to {name}. Rank {written[name]}'s is kept.")
        deleted -= {str(each) for name in written for each in (Path(name), *Path(name).parents)}
        for name in sorted(deleted & own.keys()):
            _remove(self.path / name)
        self.entries = {name: each for name, each in self.entries.items() if name not in deleted}
        for name, owner in sorted(written.items()):
            self.entries[name] = entry = scans[owner][name]
            if any(scan.get(name) != entry for scan in scans):
                self._send(name, entry, owner, is_wanted=own.get(name) != entry)

    def make(self, name: str, entry: str, chunks: Iterable[bytes]) -> None:
        """`chunks` are read only for a file."""
        if not (path := self.path / name).parent.resolve().is_relative_to(self.path) or path.name == "..":
            raise ValueError(f"{name} lies outside the folder.")
        _remove(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if entry == FOLDER:
            path.mkdir()
        elif entry.startswith(LINK):
            path.symlink_to(entry.removeprefix(LINK))
        else:
            with path.open("wb") as file:
                file.writelines(chunks)

    def _send(self, name: str, entry: str, owner: int, is_wanted: bool) -> None:
        chunks: Iterable[bytes] = ()
        if is_file(entry):
            chunks = self._workers.broadcast_chunks(owner, b"" if is_wanted else mapped(self.path / name))
        if is_wanted:
            self.make(name, entry, chunks)
        for _ in chunks:
            pass

    def _digest(self, path: Path) -> str:
        """A small file can be written twice within one tick of the clock, so only a large one's is remembered."""
        found = path.stat()
        stamp = (str(path), found.st_size, found.st_mtime_ns)
        digest = self._digests.get(stamp) or hashlib.sha256(mapped(path)).hexdigest()[:32]
        if found.st_size >= LARGE_BYTES:
            self._digests[stamp] = digest
        return digest


def is_file(entry: str) -> bool:
    return entry != FOLDER and not entry.startswith(LINK)


def mapped(path: Path) -> memoryview:
    """A file's bytes, which need not fit into memory."""
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
