"""The append-only record of a search, on a store with no append, lock or rename.

Each coordinator writes its own numbered batches of events, and its first batch says where the previous
coordinator's record ends. docs/reliability.md has the format, and why two coordinators cannot both extend it.
"""

from __future__ import annotations

import json
import re
import secrets
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import tenacity

from tfx_flock.errors import JournalError
from tfx_flock.search import events
from tfx_flock.search.events import Event
from tfx_flock.storage.location import Location
from tfx_flock.storage.run import claims_of
from tfx_flock.storage.stores.base import CONNECTIONS, Store, Unavailable

FORMAT = "tfx-flock-journal"
VERSION = 1
BUNDLE_SIZE = 200
_OBJECT = re.compile(r"(\d{6}-[0-9a-f]{8})\.(\d{9})-(\d{9})\.json")
_CLAIM = re.compile(r"\d{6}-[0-9a-f]{8}")


class Deposed(JournalError):
    """A newer coordinator, of the run `successor`, has taken the journal over."""

    successor = ""


class _Damaged(Exception):
    """A journal file that cannot be read whole."""


@dataclass(frozen=True, slots=True)
class _Batch:
    """The events of one write."""

    events: list[Event]
    after: tuple[str, int] | None
    """In a writer's first batch: the previous writer, and how many of its batches count."""


@dataclass
class Contents:
    """All that a journal holds."""

    events: list[Event] = field(default_factory=list)
    tip: tuple[str, int] | None = None
    """The last writer, and how many of its batches count."""
    warnings: list[str] = field(default_factory=list)


class Reader:
    """Reads a journal, even while it is written. Later reads fetch only what is new."""

    def __init__(self, directory: Location) -> None:
        self.directory = directory
        self._batches: dict[str, dict[int, _Batch]] = defaultdict(dict)

    def read(self) -> Contents:
        """Raises JournalError for a newer version, or any damage but a torn last write."""
        # Batches may be bundled between the listing and the read.
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(FileNotFoundError), stop=tenacity.stop_after_attempt(5)
        )
        try:
            return retrying(self._read)
        except tenacity.RetryError:
            raise JournalError(f"The journal in {self.directory} lists objects that cannot be read.") from None

    def _read(self) -> Contents:
        spans: dict[str, dict[str, range]] = defaultdict(dict)
        for match in filter(None, map(_OBJECT.fullmatch, self.directory.names())):
            spans[match[1]][match[0]] = range(int(match[2]), int(match[3]) + 1)
        contents = Contents()
        for writer in sorted(spans, reverse=True):
            count = max(span.stop for span in spans[writer].values())
            self._fetch(writer, spans[writer])
            last = _object_name(writer, count - 1, count - 1)
            if count - 1 not in self._batches[writer] and last in spans[writer]:
                contents.warnings.append(f"Dropped the torn last write {self.directory / last}.")
                count -= 1
            if count:
                contents.tip = writer, count
                break
        chain: list[_Batch] = []
        link = contents.tip
        while link:
            writer, count = link
            self._fetch(writer, spans[writer])
            if missing := [number for number in range(count) if number not in self._batches[writer]]:
                names = [name for name, span in spans[writer].items() if missing[0] in span]
                if not names and self._is_listed(writer, missing[0]):
                    raise FileNotFoundError  # A listing taken during writes can have holes.
                problem = f"{names[0]} is unreadable" if names else f"batch {missing[0]} of {writer} is missing"
                raise JournalError(
                    f"The journal in {self.directory} is damaged: {problem}. Nothing was changed. "
                    "Restore it from a copy, or give Search(directory=...) a new place to start again."
                )
            chain[:0] = (self._batches[writer][number] for number in range(count))
            link = chain[0].after
        contents.events = [event for batch in chain for event in batch.events]
        return contents

    def _is_listed(self, writer: str, number: int) -> bool:
        matches = filter(None, map(_OBJECT.fullmatch, self.directory.names()))
        return any(m[1] == writer and int(m[2]) <= number <= int(m[3]) for m in matches)

    def _fetch(self, writer: str, spans: dict[str, range]) -> None:
        known = self._batches[writer]
        wanted = [name for name, span in spans.items() if any(number not in known for number in span)]
        for name, data in zip(wanted, self._read_all(wanted), strict=True):
            try:
                known.update(zip(spans[name], _decode(data, self.directory / name), strict=True))
            except (_Damaged, ValueError):
                continue  # An error only if the chain turns out to need it.

    def _read_all(self, names: list[str]) -> Iterable[bytes]:
        places = [self.directory / name for name in names]
        if self.directory.is_nearby or len(names) < 2:
            return map(Location.read, places)
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            return list(pool.map(Location.read, places))


class Writer:
    """The one coordinator that may extend a journal. Creating one deposes every earlier writer."""

    def __init__(self, reader: Reader, run: str = "", discard: Callable[[Location], object] = Location.delete) -> None:
        self._directory = reader.directory
        self._claims = claims_of(reader.directory)
        self._discard = discard
        epoch = int(self._latest_claim().partition("-")[0] or 0) + 1
        if tip := reader.read().tip:
            epoch = max(epoch, int(tip[0].partition("-")[0]) + 1)
        self._name = f"{epoch:06d}-{secrets.token_hex(4)}"
        (self._claims / self._name).write(run.encode(), durable=True)
        # Read after claiming: all that an earlier coordinator has acknowledged is there by now.
        self.inherited = reader.read()
        self.check_claim()
        self._count = 0
        self._unbundled: list[str] = []

    def append(self, new: Sequence[Event]) -> None:
        """On return the events are durable, and every later coordinator will read them.

        Raises:
            Deposed: a newer coordinator exists, so the events must not be acknowledged.
        """
        link = {} if self._count else {"after": self.inherited.tip}
        batch = {**link, "events": [events.to_json(event) for event in new]}
        self._unbundled.append(json.dumps(batch, separators=(",", ":")))
        self._put(self._count, self._unbundled[-1:])
        self._count += 1
        self.check_claim()
        if len(self._unbundled) == BUNDLE_SIZE:
            first = self._count - BUNDLE_SIZE
            self._put(first, self._unbundled)
            self._unbundled = []
            for number in range(first, self._count):
                self._discard(self._directory / _object_name(self._name, number, number))

    def _put(self, first: int, batches: list[str]) -> None:
        body = f"[{','.join(batches)}]\n".encode()
        header = f'{{"format":"{FORMAT}","version":{VERSION},"crc32":{zlib.crc32(body)}}}\n'
        name = _object_name(self._name, first, first + len(batches) - 1)
        (self._directory / name).write(header.encode() + body, durable=True)

    def _latest_claim(self) -> str:
        return max(filter(_CLAIM.fullmatch, self._claims.names()), default="")

    def check_claim(self) -> None:
        def look(store: Store) -> str:
            claims = list(filter(_CLAIM.fullmatch, store.names(self._claims.uri)))
            if max(claims, default="") <= self._name and self._name not in claims:
                # A listing that hides this claim could hide a rival's.
                raise Unavailable(f"{self._claims} does not list this coordinator's claim. Was the folder deleted?")
            return max(claims)

        if (latest := self._claims.attempt(look)) > self._name:
            error = Deposed(
                f"Another coordinator has taken over the journal in {self._directory}, so this one stops. "
                "Give searches that run at the same time a Search(directory=...) each."
            )
            error.successor = (self._claims / latest).read().decode(errors="replace")
            raise error


def _object_name(writer: str, first: int, last: int) -> str:
    return f"{writer}.{first:09d}-{last:09d}.json"


def _decode(data: bytes, place: Location) -> list[_Batch]:
    line, _, body = data.partition(b"\n")
    header = json.loads(line)
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise _Damaged
    if header.get("version") != VERSION:
        raise JournalError(
            f"{place} has journal version {header.get('version')}, and this tfx-flock reads version "
            f"{VERSION}. Nothing was changed. Upgrade tfx-flock."
        )
    # Git and Windows tools may rewrite line ends, which are no part of the record.
    if zlib.crc32(body.rstrip() + b"\n") != header.get("crc32"):
        raise _Damaged
    return [
        _Batch([events.from_json(event) for event in batch["events"]], batch.get("after") and tuple(batch["after"]))
        for batch in json.loads(body)
    ]
