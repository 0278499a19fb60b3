"""One checkpoint's file: a ZIP of `record.json` and of the blobs that it names. docs/architecture.md has the format."""

from __future__ import annotations

import contextlib
import json
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Annotated, Literal

from pydantic import Field

from tfx_flock import jsonable
from tfx_flock.jsonable import Json, JsonObject
from tfx_flock.storage.notes import Epoch

LayerAttributes = dict[str, bool | int | float]
"""The Python numbers in a model's layers."""
_RECORD = "record.json"
_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class Stored:
    """One saved variable."""

    signature: str
    blobs: list[str]
    """In a worker's own part, the bytes of each device's copy in Base64."""


@dataclass(frozen=True)
class WorkerPart:
    """What differs from one worker to the next."""

    variables: dict[str, Stored]
    generators: JsonObject
    attributes: Annotated[LayerAttributes, Field(alias="knobs")] = field(default_factory=dict)
    first_attributes: Annotated[LayerAttributes, Field(alias="first_knobs")] = field(default_factory=dict)
    """As they were when the step was traced."""


@dataclass
class CallCounts:
    """How often a training or a validation step has been called."""

    calls: int = 0
    ran_out: list[int] = field(default_factory=list)
    """The calls that found no more data."""


@dataclass(frozen=True)
class File:
    """A file that a callback has written."""

    name: str
    """Within its callback's folder."""
    uri: str
    blob: str | None = None
    """None if the file outlasts a restart and is never rewritten."""


@dataclass(frozen=True)
class CallbackPart:
    """The saved state of one callback."""

    attributes: JsonObject
    lost: list[str]
    """What it holds that is not plain."""
    files: list[File]
    has_direction: bool
    refilled: list[str] = field(default_factory=list)
    """The attributes that were changed in place, and so may be shared with other code."""
    own_files: dict[str, list[File]] = field(default_factory=dict)
    """By the attribute or outer variable that holds their path."""


@dataclass(frozen=True)
class FitPart:
    """How far a fit had got, and what its callbacks knew."""

    epochs: list[Epoch]
    step: int | None
    """How many of the next epoch's steps are done. None between epochs."""
    training: CallCounts
    validation: CallCounts
    first_logs: dict[str, float]
    last_logs: Json
    callbacks: dict[str, CallbackPart]
    is_cut_short: bool
    """Whether a callback stopped training before its last epoch had run out."""


@dataclass(frozen=True)
class LoopPart:
    """How far a custom loop had got."""

    step: int
    calls: list[str]
    """The calls of `restore_checkpoint` that began it."""
    optimizers: dict[str, list[str]]
    """The variables that each has been built for."""


@dataclass(frozen=True, kw_only=True)
class Record:
    """The index of a checkpoint."""

    version: Literal[2]
    token: str
    """By which workers know that they have read the same file."""
    variables: dict[str, Stored]
    workers: list[WorkerPart]
    fit: FitPart | None = None
    loop: LoopPart | None = None


class Writer:
    """A checkpoint that is being written."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def put(self, data: memoryview) -> str:
        with self._blob() as (name, blob):
            for start in range(0, len(data), _CHUNK_BYTES):
                blob.write(data[start : start + _CHUNK_BYTES])
        return name

    def put_stream(self, source: IO[bytes]) -> str:
        with self._blob() as (name, blob):
            shutil.copyfileobj(source, blob, _CHUNK_BYTES)
        return name

    def finish(self, variables: dict[str, Stored], workers: list[WorkerPart], part: FitPart | LoopPart) -> None:
        record = Record(
            version=2,
            token=secrets.token_hex(8),
            variables=variables,
            workers=workers,
            fit=part if isinstance(part, FitPart) else None,
            loop=part if isinstance(part, LoopPart) else None,
        )
        self._archive.writestr(_RECORD, jsonable.encode(record))

    @contextlib.contextmanager
    def _blob(self) -> Iterator[tuple[str, IO[bytes]]]:
        name = f"blobs/{len(self._archive.filelist)}"
        with self._archive.open(name, "w", force_zip64=True) as blob:
            yield name, blob


class Checkpoint:
    """A checkpoint that is open for reading. Opening raises one of UNREADABLE."""

    def __init__(self, file: Path) -> None:
        self._archive = zipfile.ZipFile(file)
        if damaged := self._archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} is damaged")
        self.record = jsonable.load(Record, json.loads(self.get(_RECORD)))

    def get(self, name: str) -> bytes:
        return self._archive.read(name)

    def open(self, name: str) -> IO[bytes]:
        return self._archive.open(name)


UNREADABLE = (FileNotFoundError, zipfile.BadZipFile, KeyError, ValueError)
