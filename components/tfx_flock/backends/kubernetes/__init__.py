"""Indexed Jobs and TFJobs."""

from __future__ import annotations

from tfx_flock.backends.job import Backend
from tfx_flock.backends.kubernetes.settings import Kubernetes


def connect(settings: Kubernetes) -> Backend:
    from tfx_flock.backends.kubernetes.backend import KubernetesBackend

    return KubernetesBackend(settings)
