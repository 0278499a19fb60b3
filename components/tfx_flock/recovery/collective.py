"""The exchange of small messages between the workers that train one model."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TypeVar

from tfx_flock import jsonable

_T = TypeVar("_T")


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

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        return [data]
