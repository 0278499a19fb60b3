"""The exchange of small messages between the workers that train one model."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import TypeVar

from tfx_flock import jsonable
from tfx_flock.errors import JobError

_T = TypeVar("_T")
_CHUNK_BYTES = 2**22


class Collective:
    """The workers that train one model. This base class is a worker on its own.

    Every worker must make each call at the same point.
    """

    rank, size = 0, 1

    def all_gather(self, kind: type[_T], own: _T) -> list[_T]:
        """What each worker gives, in the order of their ranks."""
        if self.size == 1:
            return [own]
        return [jsonable.load(kind, json.loads(each)) for each in self.all_gather_bytes(jsonable.encode(own))]

    def broadcast(self, kind: type[_T], decide: Callable[[], _T]) -> _T:
        """What `decide` returns on the worker of rank 0, which alone calls it."""
        if self.size == 1:
            return decide()
        message = jsonable.encode(decide()) if self.rank == 0 else b""
        return jsonable.load(kind, json.loads(self.all_gather_bytes(message)[0]))

    def meet(self, call: str) -> None:
        """Checks that all workers have come to the same call, as their messages would otherwise be mixed up."""
        calls = self.all_gather(str, call)
        if other := next((rank for rank, each in enumerate(calls) if each != calls[0]), None):
            raise JobError(
                f"Rank 0 has come to {calls[0]}, and rank {other} to {calls[other]}. Every worker must make "
                "the same calls of tfx_flock.training, in the same order."
            )

    def broadcast_chunks(self, owner: int, data: memoryview | bytes) -> Iterator[bytes]:
        """The data that the worker of rank `owner` gives. Every worker must read it to its end."""
        start, own = 0, data if self.rank == owner else b""
        while chunk := self.all_gather_bytes(bytes(own[start : start + _CHUNK_BYTES]))[owner]:
            start += _CHUNK_BYTES
            yield chunk

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        return [data]
