"""A worker's line to the chief. Every call is safe to repeat, so it outlasts a chief's restart."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping
from typing import Any

import grpc

from tfx_flock.errors import FlockError
from tfx_flock.search import messages

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    # gRPC's own defaults would leave a worker waiting minutes for a chief that is already back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
_FINAL_CODES = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
}


class ChiefUnreachable(FlockError):
    pass


class Refused(FlockError):
    """The chief will never take this message."""


class Client:
    def __init__(self, address: str, token: str, patience: float, gives_up: Callable[[], bool] = bool) -> None:
        self._gives_up = gives_up
        self._address = address
        self._metadata = ((messages.TOKEN_HEADER, token),)
        self._patience = patience
        self._channel = grpc.insecure_channel(address, options=_OPTIONS)
        self._methods = {name: self._channel.unary_unary(f"/{messages.SERVICE}/{name}") for name in messages.REQUESTS}

    def call(self, method: str, request: Mapping[str, Any], patience: float | None = None) -> dict[str, Any]:
        """Tries until the chief answers, for up to `patience` seconds."""
        data = messages.encode(request)
        deadline = time.monotonic() + (patience or self._patience)
        timeout = patience or 2 * messages.LONG_POLL_SECONDS
        while True:
            try:
                reply: dict[str, Any] = json.loads(
                    self._methods[method](data, timeout=timeout, metadata=self._metadata)
                )
                return reply
            except grpc.RpcError as error:
                if error.code() in _FINAL_CODES:
                    raise Refused(f"The chief refused `{method}`: {error.details()}") from None
                if time.monotonic() >= deadline or self._gives_up():
                    raise ChiefUnreachable(
                        f"The chief at {self._address} did not answer for {patience or self._patience:g} s "
                        f"({error.code().name}: {error.details()}). Read its log, check that replicas can "
                        "reach each other, or raise Search(startup_timeout=...)."
                    ) from None
            time.sleep(0.1)

    def close(self) -> None:
        self._channel.close()
