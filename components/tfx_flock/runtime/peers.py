"""Messages between the processes of a gang over connections of their own, whichever library they train with."""

from __future__ import annotations

import contextlib
import functools
import hmac
import socket
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from tfx_flock.frameworks import LOST_PEER
from tfx_flock.frameworks.placement import Placement
from tfx_flock.processes import resources
from tfx_flock.recovery.collective import Collective

_PATIENCE_SECONDS = 60.0
_GREETING_SECONDS = 5.0


class Peers(Collective):
    """The processes of one generation, each connected to rank 0 from their first message on.

    One may work for hours while the others wait here, so the deadline of each wait is the supervisors' stall watch.
    """

    def __init__(self, placement: Placement, token: str, say: Callable[[str], None]) -> None:
        self.rank, self.size = placement.rank, placement.size
        self._address, self._say = placement.address("messages"), say
        self._key = f"{token} {placement.restarts}".encode()

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        try:
            if self.rank:
                self._to_first.send_bytes(data)
                return [self._to_first.recv_bytes() for _ in range(self.size)]
            gathered = [data, *map(self._receive, self._to_others)]
            for connection in self._to_others:
                for each in gathered:
                    connection.send_bytes(each)
            return gathered
        except (EOFError, ConnectionError) as error:
            raise RuntimeError(f"{LOST_PEER}: {error!r}") from None

    @functools.cached_property
    def _to_first(self) -> Connection:
        pause = 0.01
        while True:
            with contextlib.suppress(ConnectionRefusedError, TimeoutError):  # It has not come this far yet.
                connection = _framed(socket.create_connection(self._address, _GREETING_SECONDS))
                connection.send_bytes(self._greeting(self.rank))
                return connection
            time.sleep(pause := min(2 * pause, 0.5))

    @functools.cached_property
    def _to_others(self) -> list[Connection]:
        (host, port), found = self._address, dict[int, Connection]()
        ranks = {self._greeting(rank): rank for rank in range(1, self.size)}
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host if resources.is_loopback(host) else "", port), family=family) as server:
            server.settimeout(_PATIENCE_SECONDS)
            while len(found) < len(ranks):
                try:
                    connection = _framed(server.accept()[0])
                except TimeoutError:
                    self._tell_of_wait()
                    server.settimeout(None)
                    continue
                with contextlib.suppress(OSError, EOFError, KeyError):  # It is no peer.
                    if connection.poll(_GREETING_SECONDS):
                        found[ranks[connection.recv_bytes(100)]] = connection
        return [found[rank] for rank in sorted(found)]

    def _receive(self, connection: Connection) -> bytes:
        if not connection.poll(_PATIENCE_SECONDS):
            self._tell_of_wait()
        return connection.recv_bytes()

    def _greeting(self, rank: int) -> bytes:
        return hmac.digest(self._key, str(rank).encode(), "sha256")

    def _tell_of_wait(self) -> None:
        self._say(
            f"Rank 0 has waited {_PATIENCE_SECONDS:g} s for another worker. Every worker must make each call of "
            "tfx_flock.training that saves, restores or asks about notice, and must return from run_fn."
        )


def _framed(connected: socket.socket) -> Connection:
    connected.settimeout(None)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connected.detach())
