"""A replica's name on Vertex is a Service, which leads to two of its ports and to no other."""

from __future__ import annotations

import time

import psutil

from tfx_flock.processes.resources import Ports

OPEN_PORT = 3333
_LOOK_SECONDS = 1.0


class HostNames:
    """The host names of an emulated job.

    Each name is a loopback address of its own. Only Linux has those, so elsewhere nothing is checked.
    """

    def __init__(self, ports: Ports, has_peers: bool) -> None:
        self._is_checked = has_peers and psutil.LINUX
        self._ports, self._next_look = ports, 0.0
        self._exposed: dict[str, int] = {}

    def add(self) -> str:
        """A new replica's `host:port`."""
        port = self._ports.take()
        if not self._is_checked:
            return f"127.0.0.1:{port}"
        # All jobs' connections are seen, so a name must stand for the same port in each of them.
        host = f"127.{port // 256}.{port % 256}.2"
        self._exposed[host] = port
        return f"{host}:{port}"

    def stray_connection(self) -> str | None:
        """One that would have hung on the service."""
        if not self._is_checked or time.monotonic() < self._next_look:
            return None
        self._next_look = time.monotonic() + _LOOK_SECONDS
        for ip, port in (connection.raddr for connection in psutil.net_connections("tcp") if connection.raddr):
            if (host := ip.removeprefix("::ffff:")) in self._exposed and port not in (self._exposed[host], OPEN_PORT):
                return f"{host}:{port}"
        return None
