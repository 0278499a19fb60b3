"""Vertex AI custom jobs."""

from __future__ import annotations

from tfx_flock.backends.job import Backend
from tfx_flock.backends.vertex.settings import Vertex


def connect(settings: Vertex) -> Backend:
    from tfx_flock.backends.vertex.backend import VertexBackend

    return VertexBackend(settings)
