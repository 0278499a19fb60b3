"""Copies the inputs that TensorFlow cannot read to a machine's disk, once for all the replicas on it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tfx_flock.errors import DataError
from tfx_flock.frameworks.tensorflow import runtime
from tfx_flock.storage.invocation import Plan
from tfx_flock.storage.location import Location
from tfx_flock.storage.run import Run
from tfx_flock.storage.stores import disk, table
from tfx_flock.storage.stores.base import CONNECTIONS

VARIABLE = "TFX_FLOCK_STAGE"
_WHOLE = "whole"
_SPARE_BYTES = 2**26
_FILES_AT_ONCE = 10 * CONNECTIONS


def is_needed(uri: str, environment: Mapping[str, str]) -> bool:
    is_readable = runtime.can_read(table.scheme_of(uri))
    return not is_readable and environment.get(VARIABLE, "").strip().lower() not in ("0", "false", "no", "off")


@contextlib.contextmanager
def staged(run: Run, plan: Plan, check_in: Callable[[], object] = lambda: None) -> Iterator[Path | None]:
    """Gives a folder whose path is the same on every machine and after every restart, if the plan needs one.

    The last replica to leave deletes it. `check_in` is called now and then, and may raise.
    """
    if not (plan.staged_inputs or plan.staged_outputs):
        yield None
        return
    folder = Path(tempfile.gettempdir(), f"tfx-flock-staged-{run.key}")
    with _shared(folder):
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Its holder's every wait has a deadline.
            if not (folder / _WHOLE).exists():
                _fill(folder, plan.staged_inputs, run, check_in)
        yield folder


def size_of(uris: Sequence[str]) -> int:
    """In bytes, as far as their stores' listings say."""
    return sum(entry.size or 0 for uri in uris for entry in Location.of(uri).walk())


def copy_of(uri: str, plan: Plan, folder: Path | None) -> str:
    """What user code gets for an input."""
    is_there = folder and uri in plan.staged_inputs and (folder / _WHOLE).exists()
    return f"{folder}/{plan.staged_inputs.index(uri)}" if is_there else uri


def fetch_all(files: Mapping[Location, Path], check_in: Callable[[], object] = lambda: None) -> None:
    def fetch(source: Location) -> None:
        with disk.replacing(str(files[source]), durable=False) as partial:
            source.download(Path(partial))

    sources = list(files)
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for first in range(0, len(sources), _FILES_AT_ONCE):
            list(pool.map(fetch, sources[first : first + _FILES_AT_ONCE]))
            check_in()


def place_for(source: Location, name: str, folder: Path) -> Path:
    if {"", ".", ".."} & set(name.split("/")):
        raise DataError(
            f"{source / name} cannot be copied to a disk, as a part of its name is empty or dots. Rename it."
        )
    return folder / name


def _fill(folder: Path, uris: Sequence[str], run: Run, check_in: Callable[[], object]) -> None:
    missing, sizes = {}, dict.fromkeys(uris, 0)
    for number, uri in enumerate(uris):
        source, copy = Location.of(uri), folder / str(number)
        copy.mkdir(exist_ok=True)
        for entry in source.walk():
            if not entry.is_folder and not (target := place_for(source, entry.name, copy)).exists():
                missing[source / entry.name] = target
                sizes[uri] += (source / entry.name).size() if entry.size is None else entry.size
    if (needed := sum(sizes.values())) and needed + _SPARE_BYTES > (free := shutil.disk_usage(folder).free):
        parts = ", ".join(f"{uri} {size / 2**20:,.0f} MB" for uri, size in sizes.items())
        problem = (
            f"TensorFlow cannot read these inputs where they are, and they do not fit into {folder.parent}: they need "
            f"{(needed + _SPARE_BYTES) / 2**20:,.0f} MB ({parts}, and room to work), "
            f"and {free / 2**20:,.0f} MB is free."
        )
        if any(map(table.is_native, uris)):
            raise DataError(
                f"{problem} Give the replicas a larger disk, or env={{'TMPDIR': ...}} on one. "
                f"If your code reads such URIs by itself, give env={{'{VARIABLE}': '0'}}."
            )
        run.say(f"WARNING: {problem} Your code gets their URIs, which tfx.dsl.io.fileio can open.")
        return
    fetch_all(missing, check_in)
    (folder / _WHOLE).touch()


@contextlib.contextmanager
def _shared(folder: Path) -> Iterator[None]:
    while True:
        with contextlib.suppress(FileNotFoundError):  # The last to leave may be deleting it just now.
            folder.mkdir(mode=0o700, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if folder.exists() and os.path.samestat(os.fstat(descriptor), folder.stat()):
                break
            os.close(descriptor)
    try:
        yield
    finally:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)
