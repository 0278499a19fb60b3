"""One checkpoint's file: a ZIP of `record.json` and of the blobs that it names. docs/architecture.md has the format."""

from __future__ import annotations

import contextlib
import json
import secrets
import shutil
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Annotated, Literal

from pydantic import Field

from tfx_flock import jsonable
from tfx_flock.jsonable import Json, JsonObject
from tfx_flock.recovery import archive
from tfx_flock.recovery.fingerprint import Fingerprint, Sketch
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
    state: Json = None
    """What a `StatePart` has of this worker."""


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
    size: int | None = None


@dataclass(frozen=True)
class Change:
    """A Python value that training has changed."""

    scope: str
    """The path to the object, function or container that holds it."""
    key: str
    value: Json
    is_in_place: bool
    """Whether the same object was changed, which other code may then share."""


@dataclass(frozen=True)
class CallbackPart:
    """The saved state of one callback."""

    files: list[File]
    has_direction: bool
    own_files: dict[str, list[File]] = field(default_factory=dict)
    """By the attribute or outer variable that holds their path."""
    changes: list[Change] = field(default_factory=list)
    state: Json = None
    """What its `get_state` returned."""
    attributes: JsonObject = field(default_factory=dict)
    """Version 2 has this, `refilled` and `lost` in place of `changes`."""
    refilled: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Answer:
    """A few rows of a fit's data, and what the saved model made of them."""

    rows: list[str]
    """The blobs of their tensors."""
    outputs: list[Sketch]


@dataclass(frozen=True)
class Position:
    """tf.data's own checkpoint of the training iterator."""

    blob: str
    sources: str
    """A digest of the names of the files that it may point to."""
    others: list[str] = field(default_factory=list)
    """The blobs of the workers after the chief."""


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
    model_changes: list[Change] = field(default_factory=list)
    answer: Answer | None = None
    position: Position | None = None
    epoch_generators: JsonObject = field(default_factory=dict)
    """On JAX and PyTorch, as they were when the last step's epoch began. They decide the order of its data."""
    last_batch: str = ""
    """There, a digest of the last step's batch."""


@dataclass(frozen=True)
class LoopPart:
    """How far a custom loop had got."""

    step: int
    calls: list[str]
    """The calls of `restore_checkpoint` that began it."""
    optimizers: dict[str, list[str]]
    """The variables that each has been built for."""


@dataclass(frozen=True)
class StatePart:
    """How far a PyTorch or JAX loop had got, or what a library had written to its folder."""

    blobs: dict[str, str]
    """By the digests of their contents."""
    step: int = 0
    entries: dict[str, str] = field(default_factory=dict)
    """A folder's, by their paths."""


@dataclass(frozen=True)
class ResultsPart:
    """What the code around a loop had produced."""

    metrics: dict[str, float]
    model_files: dict[str, str]
    """Their blobs, by their paths."""


Part = FitPart | LoopPart | StatePart


@dataclass(frozen=True, kw_only=True)
class Record:
    """The index of a checkpoint."""

    version: Literal[2, 3]
    token: str
    """By which workers know that they have read the same file."""
    variables: dict[str, Stored]
    workers: list[WorkerPart]
    fit: FitPart | None = None
    loop: LoopPart | None = None
    state: StatePart | None = None
    results: ResultsPart | None = None
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    attachments: list[str] = field(default_factory=list)
    """The blobs that are objects of their own in the store."""


class Writer:
    """A checkpoint that is being written. `store` takes a file away, and returns its name as an attachment."""

    def __init__(self, zipped: zipfile.ZipFile, store: Callable[[Path], str]) -> None:
        self._archive, self._store = zipped, store
        self.attachments: list[str] = []

    def attach(self, known: str | None, download: Callable[[Path], None]) -> str:
        """Keeps a file beside the checkpoint, unless an earlier one has done so under the name `known`."""
        if known is None:
            try:
                download(file := archive.temporary_file())
                known = self._store(file)
            except BaseException:
                file.unlink(missing_ok=True)
                raise
        self.attachments.append(known)
        return known

    def put(self, data: memoryview) -> str:
        with self._blob() as (name, blob):
            for start in range(0, len(data), _CHUNK_BYTES):
                blob.write(data[start : start + _CHUNK_BYTES])
        return name

    def put_stream(self, source: IO[bytes]) -> str:
        with self._blob() as (name, blob):
            shutil.copyfileobj(source, blob, _CHUNK_BYTES)
        return name

    def finish(
        self,
        variables: dict[str, Stored],
        workers: list[WorkerPart],
        part: Part,
        facts: Fingerprint,
        results: ResultsPart | None,
    ) -> None:
        record = Record(
            version=3,
            fingerprint=facts,
            results=results,
            attachments=self.attachments,
            token=secrets.token_hex(8),
            variables=variables,
            workers=workers,
            fit=part if isinstance(part, FitPart) else None,
            loop=part if isinstance(part, LoopPart) else None,
            state=part if isinstance(part, StatePart) else None,
        )
        self._archive.writestr(_RECORD, jsonable.encode(record))

    @contextlib.contextmanager
    def _blob(self) -> Iterator[tuple[str, IO[bytes]]]:
        name = f"blobs/{len(self._archive.filelist)}"
        with self._archive.open(name, "w", force_zip64=True) as blob:
            yield name, blob


class Checkpoint:
    """A checkpoint that is open for reading. `fetch` gets it, and its attachments, from the store."""

    def __init__(self, name: str, fetch: Callable[[str, Path], None]) -> None:
        self.name, self._fetch = name, fetch
        with self._fetched(name) as file:
            self._archive = zipfile.ZipFile(file)
        if damaged := self._archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} is damaged")
        self.record = jsonable.load(Record, json.loads(self.get(_RECORD)))

    def get(self, name: str) -> bytes:
        return self._archive.read(name)

    def open(self, name: str) -> IO[bytes]:
        if name not in self.record.attachments:
            return self._archive.open(name)
        with self._fetched(name) as file:
            return file.open("rb")

    @contextlib.contextmanager
    def _fetched(self, name: str) -> Iterator[Path]:
        """The file has no name afterwards, so the disk is free again once it is closed."""
        file = archive.temporary_file()
        try:
            self._fetch(name, file)
            yield file
        finally:
            file.unlink(missing_ok=True)
