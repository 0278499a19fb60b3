"""All that knows a training library. Importing this package loads none of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from tfx_flock.cluster import Cluster
from tfx_flock.frameworks.jax import Jax
from tfx_flock.frameworks.placement import Placement
from tfx_flock.frameworks.tensorflow import TensorFlow
from tfx_flock.frameworks.torch import PyTorch


class Framework(Protocol):
    """What a supervisor must know of a library whose workers train together."""

    @property
    def variables(self) -> Sequence[str]:
        """Those that make the library look for peers. A service such as Vertex AI may set them on its own."""

    def environment(self, cluster: Cluster, placement: Placement | None) -> Mapping[str, str | None]:
        """The variables by which a process finds its peers. None unsets one."""

    def is_lost_peer(self, report: str) -> bool:
        """Whether a traceback, or the end of a log, only tells of another worker's trouble."""


FRAMEWORKS: tuple[Framework, ...] = (TensorFlow(), PyTorch(), Jax())
LOST_PEER = "Another worker has gone"
"""Begins our own error for that."""


def environment(cluster: Cluster, placement: Placement | None = None) -> dict[str, str | None]:
    """For every library, since nothing tells which of them the user's code will import."""
    found = (framework.environment(cluster, placement) for framework in FRAMEWORKS)
    return {name: value for variables in found for name, value in variables.items()}


def environment_without_peers(cluster: Cluster) -> dict[str, str | None]:
    """For a process that works by itself in that cluster, such as an evaluator or a trial."""
    in_service = [name for framework in FRAMEWORKS for name in framework.variables] if cluster.size > 1 else []
    return dict.fromkeys(["TF_CONFIG", "CLUSTER_SPEC", *in_service])


def is_lost_peer(report: str) -> bool:
    return LOST_PEER in report or any(framework.is_lost_peer(report) for framework in FRAMEWORKS)
