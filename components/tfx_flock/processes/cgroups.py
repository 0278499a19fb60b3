"""The limits of the container that this process is in, under cgroup v1 or v2."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path

_NO_LIMIT = 2**60
"""Version 1 spells "no limit" as a number above this."""
# The kernel drops cached files before it kills, so they do not count.
_HELD = {
    "memory.max": ("anon", "shmem", "kernel_stack", "pagetables", "sock", "slab_unreclaimable"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


@dataclass(frozen=True)
class MemoryLimit:
    """One cgroup's limit on memory."""

    size: int
    _file: Path

    def used(self) -> int:
        counts = dict(line.split() for line in self._file.with_name("memory.stat").read_text().splitlines())
        return sum(int(counts.get(kind, 0)) for kind in _HELD[self._file.name])


def cpu_quota(root: Path = Path("/")) -> float | None:
    """In cores."""
    quotas = []
    for folder in _folders(root, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # Version 2 spells "no limit" as `max`.
                quota, period = (int(word) for file in files for word in (folder / file).read_text().split())
                quotas += [quota / period] if quota > 0 else []
    return min(quotas, default=None)


def memory_limits(root: Path = Path("/")) -> list[MemoryLimit]:
    limits = []
    for file in (folder / name for folder in _folders(root, "memory") for name in _HELD):
        with contextlib.suppress(OSError, ValueError):
            if (size := int(file.read_text())) < _NO_LIMIT:
                limits.append(MemoryLimit(size, file))
    return limits


def _folders(root: Path, controller: str) -> list[Path]:
    """This process's group and those above it. A container may have its own group mounted as the top one."""
    folders = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, own = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
                folders += [top / each for each in (own, *own.parents)]
    return folders
