"""TensorFlow: its cluster, its datasets, its traced steps, and training on several workers."""

from __future__ import annotations

from tfx_flock.cluster import Cluster
from tfx_flock.frameworks.placement import Placement

# How TensorFlow words an error that began on another machine.
_PEER_PHRASES = ("coordination service", "Coordination service", "/job:", "ollective")
_PEER_ERRORS = ("UnavailableError", "AbortedError", "CancelledError", "DeadlineExceededError", "PSUnavailableError")


class TensorFlow:
    """The `Framework` for `tf.distribute`."""

    variables = ("TF_CONFIG",)

    def environment(self, cluster: Cluster, placement: Placement | None) -> dict[str, str | None]:
        if placement and placement.shares_workers:  # Its cluster has one process for each worker.
            return {"TF_CONFIG": None}
        # Without this, the chief would never hear that a parameter server is gone.
        for_servers = {"GRPC_FAIL_FAST": "use_caller"} if "ps" in cluster.addresses else {}
        return {"TF_CONFIG": cluster.tf_config() if cluster.size > 1 else None, **for_servers}

    def is_lost_peer(self, report: str) -> bool:
        if "Terminating process because" in report:  # TensorFlow itself aborts a process whose peer has gone.
            return True
        final = report.rpartition("\ntensorflow.python.")[2] if "\ntensorflow.python." in report else ""
        is_remote_kind = final.partition(":")[0].rpartition(".")[2] in _PEER_ERRORS
        return "Collective ops is aborted" in final or (is_remote_kind and any(each in final for each in _PEER_PHRASES))
