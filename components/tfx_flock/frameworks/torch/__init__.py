"""PyTorch: its process group, its random generators, and the state of its modules and optimizers."""

from __future__ import annotations

import os
import re

from tfx_flock.cluster import Cluster
from tfx_flock.frameworks.placement import Placement

_LOST_PEER = re.compile(
    r"gloo/transport/.*(closed by peer|reset by peer|Broken pipe|Read error|Socket closed|Connection refused)"
    r"|DistNetworkError: (?!.*already in use)|ncclRemoteError|Watchdog caught collective operation timeout"
)


class PyTorch:
    """The `Framework` for `torch.distributed`, and for all that builds on it."""

    variables = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

    def environment(self, cluster: Cluster, placement: Placement | None) -> dict[str, str | None]:
        """The variables that torchrun's agent sets, in `torch.distributed.elastic.agent.server`."""
        if placement is None:
            return {}
        host, port = placement.address("torch")
        values = {
            "RANK": placement.rank,
            "WORLD_SIZE": placement.size,
            "LOCAL_RANK": placement.local_rank,
            "LOCAL_WORLD_SIZE": placement.sizes[placement.worker],
            "GROUP_RANK": placement.worker,
            "GROUP_WORLD_SIZE": len(placement.sizes),
            "ROLE_NAME": "default",
            "ROLE_RANK": placement.rank,
            "ROLE_WORLD_SIZE": placement.size,
            "MASTER_ADDR": host,
            "MASTER_PORT": port,
            "TORCHELASTIC_RUN_ID": placement.run_id,
            "TORCHELASTIC_RESTART_COUNT": placement.restarts,
            "TORCHELASTIC_MAX_RESTARTS": placement.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,  # There is no agent, so rank 0 holds the store.
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        }
        return {name: str(value) for name, value in values.items()}

    def is_lost_peer(self, report: str) -> bool:
        return bool(_LOST_PEER.search(report))
