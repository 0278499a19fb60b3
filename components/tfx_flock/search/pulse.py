"""Sends one machine's heartbeats, from a process of its own.

A thread in the worker would fall silent whenever a busy trial held the GIL. The supervisor cannot
do it either: it has to fork, and so may never use gRPC.
"""

from __future__ import annotations

import contextlib
import os
import time
from typing import NoReturn

import psutil

from tfx_flock.processes.children import is_stopped
from tfx_flock.search.chief import beat_interval
from tfx_flock.search.client import ChiefUnreachable, Client
from tfx_flock.storage import Location

_LOOK_SECONDS = 0.1
DEATHS_KEPT = 100


def beat(address: str, token: str, roster: Location, lease_timeout: float) -> NoReturn:
    """Reports on the workers in `roster`, and kills those whose trial the chief has given up.

    The roster holds `alive`, a list of worker ids with their process ids, and `dead`, ids with causes.
    """
    client = Client(address, token, lease_timeout)
    interval = beat_interval(1, lease_timeout)
    reported: dict[str, str] = {}
    next_beat = 0.0
    while True:
        known = roster.read_json()
        if known["dead"] != reported or time.monotonic() >= next_beat:
            sent = time.monotonic()
            next_beat = sent + interval
            alive = [worker for worker, pid in known["alive"] if not is_stopped(pid)]
            dead = {worker: cause for worker, cause in known["dead"].items() if worker not in reported}
            with contextlib.suppress(ChiefUnreachable):
                reply = client.call("heartbeat", {"alive": alive, "dead": dead}, patience=3 * interval)
                reported, next_beat = known["dead"], sent + reply["interval"]
                for worker, pid in known["alive"]:
                    if worker in reply["revoked"]:
                        _kill_sibling(pid)
        time.sleep(_LOOK_SECONDS)


def _kill_sibling(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.ppid() == os.getppid():  # The id may have been reused since the roster was written.
            process.kill()
