"""The files that a callback has written during one `fit`, which a restart may have lost or run ahead of."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import socket
from collections.abc import Callable

import keras

from tfx_flock.frameworks.keras import callbacks, variables
from tfx_flock.recovery import archive
from tfx_flock.recovery.checkpoint import Checkpoint, File, Writer
from tfx_flock.storage.location import Location

_MAX_FILES = 10_000
_LEAST_ATTACHED_BYTES = 2**18
_FIELD = r"\{[^{}]*\}"
_UNFINISHED = re.compile(r"\.(lockfile|tempstate\d+)$")
"""What tf.data has while it writes a cache."""
_COMPANIONS = r"(\.index|\.data-\d+-of-\d+)?"


class CallbackFiles:
    """The files that one callback writes.

    Made before the callback has begun to write. `own_path` is one that a user's callback holds, in its place.
    """

    def __init__(self, callback: keras.callbacks.Callback, own_path: str | None = None) -> None:
        self._callback, self._is_numbered = callback, False
        self._patterns: list[str] = []
        """For each level under the folder."""
        self._folder = Location.of(".")
        if isinstance(callback, callbacks.TENSORBOARDS):
            self._folder = Location.of(callback.log_dir)
            self._patterns = ["train|validation", r"events\.out\.tfevents\..+"]
        elif isinstance(callback, callbacks.CSV_LOGGERS):
            file = Location.of(callback.filename)
            self._folder, self._patterns = file.parent, [re.escape(file.name)]
        elif own_path or isinstance(callback, callbacks.MODEL_CHECKPOINTS):
            self._folder = Location.of(own_path or callback.filepath)
            self._is_numbered = bool(own_path or re.search(_FIELD, self._folder.uri))
            while not self._patterns or re.search(_FIELD, self._folder.uri):
                self._patterns.insert(0, ".+".join(map(re.escape, re.split(_FIELD, self._folder.name))))
                self._folder = self._folder.parent
            self._patterns[-1] += _COMPANIONS
        self._before, self._restored = self._stamps(), set[str]()
        self._attached: dict[tuple[str, int], str] = {}
        """By a file's name and stamp, the name under which the store has it."""

    @property
    def is_known(self) -> bool:
        """Whether this is a callback of Keras's own, whose files follow a known pattern."""
        return bool(self._patterns) and not variables.is_users(type(self._callback))

    def save(self, writer: Writer, outlasts_restart: Callable[[str], bool]) -> list[File]:
        files, attached = [], {}
        for name, stamp in self._stamps().items():
            file = self._folder / name
            if name not in self._restored and not self._has_written(name, stamp):
                continue
            if self._is_numbered and outlasts_restart(file.uri):
                files.append(File(name, file.uri))
            elif (size := _size(file) or 0) >= _LEAST_ATTACHED_BYTES and (stamp or self._is_numbered):
                attached[name, stamp] = writer.attach(self._attached.get((name, stamp)), file.download)
                files.append(File(name, file.uri, attached[name, stamp], size))
            else:
                with file.open() as stream:
                    files.append(File(name, file.uri, writer.put_stream(stream)))
        self._attached = attached
        return files

    def restore(self, files: list[File], checkpoint: Checkpoint, has_other_writers: bool) -> list[str]:
        """Returns those that are gone."""
        gone, is_csv = [], bool(files) and isinstance(self._callback, callbacks.CSV_LOGGERS)
        if (
            is_csv
            and has_other_writers
            and self._callback.append
            and self._before
            and _size(self._folder / files[0].name)
        ):
            return []  # Its later rows may be another trial's.
        if is_csv:
            callbacks.close_csv(self._callback)
        for file in (file for file in files if ".." not in file.name.split("/")):
            self._restored.add(file.name)
            target, copy = self._folder / file.name, archive.temporary_file()
            try:
                if self._callback is None and _size(target) is not None:
                    pass  # Others may write there too.
                elif self._is_numbered and file.size and _size(target) == file.size:
                    pass  # It was written once, and is still there.
                elif file.blob:
                    with checkpoint.open(file.blob) as source, copy.open("wb") as stream:
                        shutil.copyfileobj(source, stream)
                    target.take(copy)
                elif _size(target) is None:
                    Location(file.uri).download(copy)
                    target.take(copy)
                if file.blob and file.size and self._callback is not None:
                    self._attached[file.name, _stamp(target)] = file.blob
            except FileNotFoundError:
                gone.append(file.name)
            copy.unlink(missing_ok=True)
        if is_csv:
            callbacks.reopen_csv(self._callback)
        return gone

    def _has_written(self, name: str, stamp: int) -> bool:
        if archive.TEMPORARY in name or _UNFINISHED.search(name):
            return False
        if isinstance(self._callback, callbacks.TENSORBOARDS):
            return name not in self._before and f".{socket.gethostname()}.{os.getpid()}." in name
        # A bucket's files have no stamps here.
        return stamp != self._before.get(name) or not (self._folder.is_local or self._is_numbered)

    def _stamps(self) -> dict[str, int]:
        found = [self._folder] if self._patterns else []
        for pattern in self._patterns:
            found = [folder / name for folder in found for name in folder.names() if re.fullmatch(pattern, name)]
        files = (file for each in found for file in (each.files() if each.is_directory() else [each]))
        return {file.uri.removeprefix(f"{self._folder}/"): _stamp(file) for file in itertools.islice(files, _MAX_FILES)}


def _size(file: Location) -> int | None:
    try:
        return file.size()
    except FileNotFoundError:
        return None


def _stamp(file: Location) -> int:
    try:
        return os.stat(file.uri).st_mtime_ns if file.is_local else 0
    except FileNotFoundError:
        return 0
