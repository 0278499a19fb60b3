"""An object as a stream, fetched a range at a time."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

from tfx_flock.storage.stores.base import CHUNK_BYTES

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_FIRST_BYTES = 2**16


class RangeReader(io.RawIOBase):
    """A stream over an object.

    Ranges double, so a look at an object's head is cheap, and reading all of it takes few requests.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._fetched, self._unread = fetch, size, 0, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        if (count := self._unread.readinto(buffer)) or self._fetched == self._size:
            return count
        stop = min(self._size, self._fetched + min(max(self._fetched, _FIRST_BYTES), CHUNK_BYTES))
        self._unread, self._fetched = io.BytesIO(self._fetch(self._fetched, stop)), stop
        return self._unread.readinto(buffer)
