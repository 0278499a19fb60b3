"""Where one process stands among those that train together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tfx_flock.cluster import Cluster

PORTS = ("torch", "jax", "messages")
"""Each server has a port of its own, as TensorFlow's takes the one in `TF_CONFIG` at the first op."""


@dataclass(frozen=True)
class Placement:
    """One process of a gang. A worker is what torchrun calls a node, and may have several processes."""

    cluster: Cluster
    host: str
    """The first worker's own address, at which every port can be reached. An IPv6 address has brackets."""
    ports: Mapping[str, int]
    sizes: Sequence[int]
    """How many processes each worker has."""
    local_rank: int = 0
    run_id: str = ""
    restarts: int = 0
    max_restarts: int = 0

    @property
    def worker(self) -> int:
        return 0 if self.cluster.is_chief else self.cluster.index + 1

    @property
    def rank(self) -> int:
        return sum(self.sizes[: self.worker]) + self.local_rank

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def shares_workers(self) -> bool:
        """Whether any worker has several processes."""
        return self.size > len(self.sizes)

    def address(self, port: str) -> tuple[str, int]:
        return self.host.strip("[]"), self.ports[port]
