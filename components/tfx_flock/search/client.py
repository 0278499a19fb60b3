"""A worker's line to the coordinator. Every call is safe to repeat, so it outlasts the coordinator's restart."""

from __future__ import annotations

import json
from collections.abc import Callable

import grpc
import tenacity

from tfx_flock import jsonable
from tfx_flock.errors import FlockError
from tfx_flock.processes import activity
from tfx_flock.search import messages
from tfx_flock.search.messages import Reply, Request
from tfx_flock.storage.location import OUTAGE_SECONDS

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    # gRPC's own defaults would leave a worker waiting minutes for a coordinator that is already back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
_FINAL_CODES = {
    grpc.StatusCode.DATA_LOSS,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
}


class Unreachable(FlockError):
    """The error for a coordinator that has not answered in time."""


class Refused(FlockError):
    """The coordinator will never take this message."""


class Client:
    """A worker's connection to the coordinator."""

    def __init__(
        self, address: str, token: str, patience: float, gives_up: Callable[[], bool] = bool, lease: float = 60
    ) -> None:
        self._address, self._patience, self._gives_up = address, patience, gives_up
        self._metadata = ((messages.TOKEN_HEADER, token),)
        self._channel = grpc.insecure_channel(address, options=[*_OPTIONS, *_keepalive(lease)])
        self._methods = {
            kind.METHOD: self._channel.unary_unary(f"/{messages.SERVICE}/{kind.METHOD}") for kind in messages.REQUESTS
        }

    def call(self, request: Request[Reply], patience: float | None = None) -> Reply:
        """Tries until the coordinator answers, for up to `patience` seconds."""
        seconds, timeout = patience or self._patience, patience or 2 * messages.LONG_POLL_SECONDS
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._may_pass),
            wait=tenacity.wait_fixed(0.1),
            stop=lambda state: (state.seconds_since_start or 0) >= seconds + (0 if patience else _allowance(state)),
            reraise=True,
        )
        try:
            with activity.resting():
                data = retrying(self._methods[request.METHOD], jsonable.encode(request), timeout, self._metadata)
        except grpc.RpcError as error:
            if error.code() in _FINAL_CODES:
                raise Refused(f"The coordinator refused `{request.METHOD}`: {error.details()}") from None
            raise Unreachable(
                f"The coordinator at {self._address} did not answer for {seconds:g} s "
                f"({error.code().name}: {error.details()}). Read chief.log, check that replicas can "
                "reach each other, or raise Search(startup_timeout=...)."
            ) from None
        return jsonable.load(request.reply_type(), json.loads(data))

    def close(self) -> None:
        self._channel.close()

    def _may_pass(self, error: BaseException) -> bool:
        return isinstance(error, grpc.RpcError) and error.code() not in _FINAL_CODES and not self._gives_up()


def _keepalive(lease: float) -> list[tuple[str, int]]:
    """A machine that vanishes resets no connection, and TCP would take 15 minutes to give one up."""
    wait = round(1000 * min(max(lease / 4, 1), 60))
    return [
        ("grpc.keepalive_time_ms", wait),
        ("grpc.keepalive_timeout_ms", wait),
        ("grpc.http2.ping_timeout_ms", wait),
        ("grpc.min_reconnect_backoff_ms", wait),  # Despite its name, the time allowed for connecting.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _allowance(state: tenacity.RetryCallState) -> float:
    """A coordinator that takes a call and does not answer is waiting for its store."""
    error = state.outcome and state.outcome.exception()
    is_slow = isinstance(error, grpc.RpcError) and error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    return OUTAGE_SECONDS if is_slow else 0
