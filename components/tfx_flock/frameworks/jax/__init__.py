"""JAX: its distributed runtime, and its arrays."""

from __future__ import annotations

import re

from tfx_flock.cluster import Cluster
from tfx_flock.frameworks.placement import Placement

_LOST_PEER = re.compile(
    r"Gloo [\w -]+ failed:.*(closed by peer|reset by peer|Broken pipe|Read error|Socket closed|Connection refused)"
    r"|Terminating process because the (JAX distributed|coordinator detected)"
)


class Jax:
    """The `Framework` for `jax.distributed`. JAX has no variable for a process's number, so `joining` gives that."""

    variables = ("JAX_COORDINATOR_ADDRESS",)

    def environment(self, cluster: Cluster, placement: Placement | None) -> dict[str, str | None]:
        if placement is None:
            return {}
        own_gpu = {"JAX_LOCAL_DEVICE_IDS": str(placement.local_rank)} if placement.shares_workers else {}
        return {"JAX_COORDINATOR_ADDRESS": f"{placement.host}:{placement.ports['jax']}", **own_gpu}

    def is_lost_peer(self, report: str) -> bool:
        return bool(_LOST_PEER.search(report))
