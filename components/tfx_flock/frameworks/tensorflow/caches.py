"""Clears away what a killed process has left of a dataset's cache file, which tf.data takes for a live writer's."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable

import psutil
import tensorflow as tf

from tfx_flock.compat.patching import Patch, wrapping
from tfx_flock.compat.table import CHECKPOINTS, Patches

_LOCK = ".lockfile"


def install(patches: Patches) -> Patch:
    def cache(
        original: Callable[..., tf.data.Dataset], dataset: tf.data.Dataset, *args: object, **kwargs: object
    ) -> tf.data.Dataset:
        name = args[0] if args else kwargs.get("filename")
        if name and isinstance(name, str | bytes | os.PathLike):
            with patches.guarding(CHECKPOINTS), contextlib.suppress(tf.errors.OpError):
                _clear(os.fsdecode(name))
        return original(dataset, *args, **kwargs)

    return wrapping(tf.data.Dataset, "cache", cache)


def _clear(name: str) -> None:
    """A writer is dead if none of its files has changed since this process started."""
    folder, stem = os.path.split(name)
    files = [os.path.join(folder, each) for each in tf.io.gfile.listdir(folder or ".") if each.startswith(f"{stem}_")]
    started = psutil.Process().create_time()
    for lock in (file for file in files if file.endswith(_LOCK)):
        written = [file for file in files if file.startswith(f"{lock.removesuffix(_LOCK)}.")]
        if all(tf.io.gfile.stat(file).mtime_nsec / 1e9 < started + 1 for file in written):
            logging.getLogger(__name__).warning("The cache %s was left unfinished, and is made again.", name)
            for file in written:
                tf.io.gfile.remove(file)
