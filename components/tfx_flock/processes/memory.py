"""Watches workers' memory. The largest is killed just before it runs out, or the kernel would take the container."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import psutil

from tfx_flock.processes import cgroups

_MB = 2**20
_LEAST_SPARE, _MOST_SPARE, _SPARE_SHARE = 64 * _MB, 512 * _MB, 0.03
_BYTES_PER_SECOND = 8000 * _MB
"""Faster than a few cores can fill new pages."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.5
_DYING_SECONDS = 5.0
_GROWTH, _SCARCE_SHARE, _LOOK_SECONDS = 1.3, 0.25, 0.05


@dataclass(frozen=True)
class Gauge:
    """A pool of memory, with its size and its use."""

    size: int
    used: Callable[[], int]

    def room(self) -> float:
        return self.size - self.used() - min(max(_LEAST_SPARE, _SPARE_SHARE * self.size), _MOST_SPARE)


class Growth:
    """Notices when this process holds much more memory than at its first measurement."""

    def __init__(self) -> None:
        self._process, self._baseline, self._next_look = psutil.Process(), 0, 0.0
        self.has_grown = False

    def measure(self) -> None:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            held = self._process.memory_info().rss
            self._baseline = self._baseline or held
            self.has_grown = held > _GROWTH * self._baseline


def is_scarce() -> bool:
    """Whether little is left of the container's memory, or of the machine's."""
    return any(gauge.room() < _SCARCE_SHARE * gauge.size for gauge in gauges(is_remote=True))


def gauges(is_remote: bool) -> list[Gauge]:
    """A workstation's memory is its owner's affair, and swap makes even a limit there a soft one."""
    if not is_remote and psutil.swap_memory().total:
        return []
    total = psutil.virtual_memory().total
    limits = [Gauge(limit.size, limit.used) for limit in cgroups.memory_limits() if limit.size < total]
    # With a limit of its own, a replica is not to blame for a node that is full.
    return limits or ([Gauge(total, lambda: total - psutil.virtual_memory().available)] if is_remote else [])


@contextlib.contextmanager
def guarded(
    watched: Sequence[Gauge], workers: Callable[[], Mapping[str, int]], blame: Callable[[str, str], None]
) -> Iterator[None]:
    """`workers` gives names with process ids. `blame(name, reason)` is called just before that worker is killed.

    Both are called on a thread, since the supervisor's own loop may be waiting for its store.
    """
    is_over = threading.Event()

    def watch() -> None:
        pause = 0.0
        while not is_over.wait(pause):
            room, size = min((gauge.room(), gauge.size) for gauge in watched)
            pause = min(max(room / _BYTES_PER_SECOND, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            if room < 0:
                _kill_largest(workers(), size, blame)

    if watched:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _kill_largest(workers: Mapping[str, int], limit: int, blame: Callable[[str, str], None]) -> None:
    families = {name: _family(pid) for name, pid in workers.items()}
    held, name = max(((sum(family.values()), name) for name, family in families.items()), default=(0, ""))
    if not held:
        return
    blame(
        name,
        f"ran out of memory: it held {held / _MB:,.0f} MB, and its replica was about to pass {limit / _MB:,.0f} MB. "
        "Give the replica more memory or fewer trials at once, or narrow the search space",
    )
    for process in families[name]:
        with contextlib.suppress(psutil.Error):
            process.kill()
    # Until its pages are free, the next largest would look guilty.
    for _ in range(int(_DYING_SECONDS / _SHORTEST_PAUSE)):
        if all(map(_has_ended, families[name])):
            return
        time.sleep(_SHORTEST_PAUSE)


def _family(pid: int) -> dict[psutil.Process, int]:
    """A process and its descendants, with the bytes that each holds."""
    family = {}
    with contextlib.suppress(psutil.Error):
        head = psutil.Process(pid)
        for process in (head, *head.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                family[process] = process.memory_info().rss
    return family


def _has_ended(process: psutil.Process) -> bool:
    try:
        # A zombie's other threads may still be giving its pages back.
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.Error:
        return True
