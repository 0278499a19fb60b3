"""Processes on this machine."""

from __future__ import annotations

from tfx_flock.backends.job import Backend
from tfx_flock.backends.local.settings import Local


def connect(settings: Local) -> Backend:
    from tfx_flock.backends.local.backend import LocalBackend

    return LocalBackend(settings)
