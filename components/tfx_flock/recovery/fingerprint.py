"""What tells one fit from another: digests of what it starts from and of what it does."""

from __future__ import annotations

import hashlib
import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

Sketch = tuple[float, float]
"""Of an array of floats: its length as a vector, and its part along one fixed direction."""

_SKETCHED_NUMBERS, _SKETCHED_COLUMNS = 2**16, 16
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 1e-4, 1e-6
_CHUNK_BYTES = 2**22
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Fingerprint:
    """The facts about one call. Each key is a phrase that a message can name.

    Only the facts that two fingerprints both have are compared, so a fact that cannot be known is left out.
    """

    digests: dict[str, str] = field(default_factory=dict)
    sketches: dict[str, list[Sketch]] = field(default_factory=dict)
    """For numbers that may be rounded differently, such as the mean of the same rows in another order."""

    def difference(self, other: Fingerprint) -> str | None:
        """The first fact in which they differ."""
        for key, own in self.digests.items():
            if other.digests.get(key, own) != own:
                return key
        for key, sketches in self.sketches.items():
            if not are_close(sketches, other.sketches.get(key, sketches)):
                return key
        return None


def digest(value: object) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def sketch(array: np.ndarray) -> Sketch:
    flat = array.reshape(-1)
    sample = np.nan_to_num(np.real(flat[:: flat.size // _SKETCHED_NUMBERS + 1]).astype(np.float64), False, 1, 2, -2)
    if sample.size == 1:  # A learning rate may be smaller than the absolute error.
        sample /= _ABSOLUTE_ERROR
    return float(np.linalg.norm(sample)), float(sample @ np.cos(np.arange(sample.size) ** 1.5))


def sketch_of_rows(array: np.ndarray) -> Sketch:
    """The same for the same rows in another order."""
    rows = array.reshape(len(array), -1)
    rows = np.nan_to_num(rows[:, :: rows.shape[1] // _SKETCHED_COLUMNS + 1].astype(np.float64), False, 1, 2, -2)
    return sketch(np.sort((rows - rows.mean(axis=0)) @ np.cos(np.arange(rows.shape[1]) ** 1.5)))


def are_close(first: Sequence[Sketch], second: Sequence[Sketch], error: float = _RELATIVE_ERROR) -> bool:
    if len(first) != len(second):
        return False
    for own, other in zip(first, second, strict=True):
        if math.dist(own, other) > error * own[0] + _ABSOLUTE_ERROR:
            return False
    return True


def digest_of_rows(columns: Sequence[np.ndarray]) -> str:
    """The same for the same rows in another order. Arrays of one length are taken as the parts of the same rows."""
    by_length: dict[int, np.ndarray] = {}
    for column in map(np.atleast_1d, columns):
        hashes = by_length.get(len(column), np.zeros(len(column), np.uint64))
        by_length[len(column)] = _mixed(hashes + _row_hashes(column))
    totals = [int(hashes.sum()) for hashes in by_length.values()]
    return digest([[column.shape for column in columns], totals])


def _row_hashes(column: np.ndarray) -> np.ndarray:
    rows = column.reshape(len(column), column.size // max(len(column), 1))
    if column.dtype.kind in "OSU" or column.itemsize not in (1, 2, 4, 8):
        return np.array([zlib.crc32(_as_text(row)) for row in rows], np.uint64)
    weights = _mixed(np.arange(1, rows.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    hashes, count = np.zeros(len(rows), np.uint64), _CHUNK_BYTES // max(weights.nbytes, 1) + 1
    for start in range(0, len(rows), count):
        bits = np.ascontiguousarray(rows[start : start + count]).view(f"u{column.itemsize}")
        hashes[start : start + count] = bits.astype(np.uint64) @ weights
    return hashes


def _as_text(row: np.ndarray) -> bytes:
    return "\0".join(map(str, row)).encode(errors="replace")


def _mixed(words: np.ndarray) -> np.ndarray:
    for _ in range(2):
        words = words * _MIXER
        words ^= words >> np.uint64(31)
    return words
