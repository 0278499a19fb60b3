"""The workers that train one trial together. Only their leader talks to the chief."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_flock.oracles.proxy import Line, Retire
from tfx_flock.steps.task import is_peer_error

Message = dict[str, Any]


class Group:
    """A worker on its own."""

    is_leader = True
    strategy: Any = None

    def __init__(self, line: Line) -> None:
        self._line = line

    def agree(self, decide: Callable[[], Message]) -> Message:
        """What `decide` returns on the leader. Every member must call it at the same point."""
        return decide()

    def call(self, method: str, request: Mapping[str, Any]) -> Message:
        return self._line.call(method, request)


class SynchronousGroup(Group):
    def __init__(self, line: Line, strategy: Any, is_leader: bool) -> None:
        super().__init__(line)
        self.strategy, self.is_leader = strategy, is_leader

    def agree(self, decide: Callable[[], Message]) -> Message:
        data = json.dumps(decide()).encode() if self.is_leader else b""
        size = int.from_bytes(self._broadcast(len(data).to_bytes(4, "big")), "big")
        message: Message = json.loads(self._broadcast(data.ljust(size, b"\0")))
        return message

    def call(self, method: str, request: Mapping[str, Any]) -> Message:
        if method == "ask":
            return self.agree(lambda: self._line.call(method, request))
        if method == "finish" and request["outcome"] in ("error", "rejected"):
            # The members may be out of step now, so the one that knows the cause reports it, and all restart.
            if not is_peer_error(request.get("message", "")):
                self._line.call(method, request)
            raise Retire
        return self._line.call(method, request) if self.is_leader or method == "trials" else {}

    def _broadcast(self, data: bytes) -> bytes:
        """A sum to which only the first replica adds. Floats, because NCCL reduces no integers."""
        numbers = np.frombuffer(data, np.uint8).astype(np.float32)
        shares = self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(numbers * (context.replica_id_in_sync_group == 0))
        )
        return bytes(self.strategy.reduce("SUM", shares, axis=None).numpy().astype(np.uint8).tobytes())
