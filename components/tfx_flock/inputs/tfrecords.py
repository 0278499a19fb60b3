"""Says what a supposed TFRecord file really is, without TensorFlow."""

from __future__ import annotations

import gzip
import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import google_crc32c

from tfx_flock.storage.location import Location

GZIP, ZLIB, UNCOMPRESSED = "GZIP", "ZLIB", "uncompressed"
_HEADER = struct.Struct("<QI")
_CHUNK = 2**18
_SIGNATURES = {
    b"PAR1": "Parquet",
    b"\x1f\x8b": "a GZIP file",
    b"PK\x03\x04": "a ZIP archive",
    b"BZh": "a bzip2 file",
    b"\x28\xb5\x2f\xfd": "a Zstandard file",
    b"\xfd7zXZ": "an xz file",
    b"Obj\x01": "an Avro file",
    b"version https://git-lfs": "a Git LFS pointer",
}


@dataclass(frozen=True)
class Finding:
    """What one file has turned out to be."""

    compression: str
    records: int
    is_whole: bool
    """Whether the file was read to its end."""
    content: str | None = None
    """What the file holds, if it is not TFRecords."""
    damage: str | None = None

    @property
    def is_empty(self) -> bool:
        return self.is_whole and not (self.records or self.content or self.damage)


class Unreadable(Exception):
    """The error for a file that `read` could not read to its end."""


class _Damage(Unreadable):
    """A record that is cut short or corrupt."""


class _NotRecords(Unreadable):
    """A file that holds something other than records."""


class _LimitReached(Unreadable):
    """The end of the bytes that the caller wanted read."""


def inspect(file: Location, limit: int | None) -> Finding:
    """Reads up to `limit` bytes of records, or with None the whole file."""
    compression, count = compression_of(file), 0
    try:
        for _ in read(file, compression, limit):
            count += 1
    except _LimitReached:
        return Finding(compression, count, is_whole=False)
    except _NotRecords as error:
        return Finding(compression, 0, is_whole=False, content=str(error))
    except _Damage as error:
        return Finding(compression, count, is_whole=False, damage=f"{error} after {count} records")
    return Finding(compression, count, is_whole=True)


def compression_of(file: Location) -> str:
    with file.open() as stream:
        head = stream.read(_HEADER.size)
    # A record's length can look like either magic number, so its checksum is asked first.
    if _is_header(head) or len(head) < 2:
        return UNCOMPRESSED
    if head.startswith(b"\x1f\x8b"):
        return GZIP
    is_zlib = head[0] & 0x8F == 8 and int.from_bytes(head[:2], "big") % 31 == 0 and not head[1] & 0x20
    return ZLIB if is_zlib else UNCOMPRESSED


def read(file: Location, compression: str, limit: int | None = None) -> Iterator[bytes]:
    with file.open() as raw:
        stream: Any = raw
        if compression == GZIP:
            stream = gzip.GzipFile(fileobj=raw, mode="rb")
        elif compression == ZLIB:
            stream = io.BufferedReader(_Inflater(raw))
        try:
            yield from _records(stream, limit)
        except EOFError:
            raise _Damage("cut short") from None
        except (zlib.error, gzip.BadGzipFile):
            raise _Damage("corrupt") from None


def _records(stream: IO[bytes], limit: int | None) -> Iterator[bytes]:
    position = 0
    while header := stream.read(_HEADER.size):
        if not _is_header(header):
            if position == 0 and (len(header) == _HEADER.size or b"\0" not in header):
                raise _NotRecords(_describe(header + stream.read(500)))
            raise _Damage("corrupt" if len(header) == _HEADER.size else "cut short")
        length = _HEADER.unpack(header)[0]
        position += _HEADER.size + length + 4
        if limit is not None and position > limit:
            raise _LimitReached
        data, checksum = stream.read(length), stream.read(4)
        if len(checksum) < 4:
            raise EOFError
        if _checksum(data) != int.from_bytes(checksum, "little"):
            raise _Damage("corrupt")
        yield data


def _is_header(header: bytes) -> bool:
    return len(header) == _HEADER.size and _checksum(header[:8]) == _HEADER.unpack(header)[1]


def _checksum(data: bytes) -> int:
    """CRC-32C, masked as the TFRecord format asks."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _describe(head: bytes) -> str:
    for signature, name in _SIGNATURES.items():
        if head.startswith(signature):
            return name
    if head[257:262] == b"ustar":
        return "a tar archive"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"<"):
        return "an HTML page" if b"html" in text else "an XML document"
    return (
        "text, such as CSV or JSON" if all(byte >= 32 or byte in b"\t\r\n" for byte in head) else "unknown binary data"
    )


class _Inflater(io.RawIOBase):
    """A stream that decompresses another."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source, self._state = source, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data and not self._state.eof:
            compressed = self._state.unconsumed_tail or self._source.read(_CHUNK)
            data = self._state.decompress(compressed, len(buffer))
            if not (data or compressed or self._state.eof):
                raise EOFError
        buffer[: len(data)] = data
        return len(data)
