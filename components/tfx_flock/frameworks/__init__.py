"""All that knows a training library. Importing this package loads none of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from tfx_flock.cluster import Cluster
from tfx_flock.frameworks.tensorflow import TensorFlow


class Framework(Protocol):
    """What a supervisor must know of a library whose workers train together."""

    def environment(self, cluster: Cluster) -> Mapping[str, str | None]:
        """The variables by which a worker finds its peers. None unsets one."""

    def is_lost_peer(self, report: str) -> bool:
        """Whether a traceback, or the end of a log, only tells of another worker's trouble."""


FRAMEWORKS: tuple[Framework, ...] = (TensorFlow(),)


def environment(cluster: Cluster) -> dict[str, str | None]:
    """For every library, since nothing tells which of them the user's code will import."""
    return {name: value for framework in FRAMEWORKS for name, value in framework.environment(cluster).items()}


def is_lost_peer(report: str) -> bool:
    return any(framework.is_lost_peer(report) for framework in FRAMEWORKS)
