"""From a backend's settings to the backend. A cloud's SDK is imported only when it is used."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from tfx_flock.cluster import Role
from tfx_flock.errors import ConfigError
from tfx_flock.jobs import stock_config
from tfx_flock.jobs.job import Backend
from tfx_flock.jobs.local import LocalBackend
from tfx_flock.settings.backend import BackendSettings, Local
from tfx_flock.settings.base import parse_object, suggest
from tfx_flock.settings.kubernetes import Kubernetes
from tfx_flock.settings.vertex import Vertex

PROPERTY = "flock_backend"
_KINDS: dict[str, type[BackendSettings]] = {"local": Local, "vertex": Vertex, "kubernetes": Kubernetes}
_ADDRESS_FIELDS = ("backend", "project", "region", "kind", "namespace", "context", "kubeconfig", "image")


def choose(properties: Mapping[str, Any], kind: str) -> BackendSettings:
    """The `backend` argument, or else the stock Vertex keys, or else this machine."""
    config = json.loads(properties.get("custom_config") or "null")
    if properties.get(PROPERTY):
        return parse(properties[PROPERTY])
    settings = stock_config.vertex_settings(config, kind) if isinstance(config, dict) else None
    if settings is None:
        return Local()
    from tfx_flock.jobs import vertex_request

    # The service enforces the user's own timeout, so the executor must not give up before it.
    scheduling = vertex_request.normalise(settings.job_spec).get("scheduling", {})
    allowed = sum(float(scheduling.get(name, "0s")[:-1]) for name in ("timeout", "max_wait_duration"))
    return dataclasses.replace(settings, timeout=max(settings.timeout, allowed))


def parse(text: str) -> BackendSettings:
    kind = str(parse_object(text, "backend").get("backend"))
    if kind not in _KINDS:
        raise ConfigError(f'The backend\'s JSON has "backend": {kind!r}. {suggest(kind, _KINDS)}')
    return _KINDS[kind].from_json(text)


def connect(settings: BackendSettings) -> Backend:
    if isinstance(settings, Vertex):
        from tfx_flock.jobs.vertex import VertexBackend

        return VertexBackend(settings)
    if isinstance(settings, Kubernetes):
        from tfx_flock.jobs.kubernetes import KubernetesBackend

        return KubernetesBackend(settings)
    return LocalBackend(settings)


def given_counts(settings: BackendSettings) -> dict[Role, int]:
    """The replicas of each role, where the user has laid out the cluster by hand."""
    if not isinstance(settings, Vertex):
        return {}
    from tfx_flock.jobs import vertex_request

    return vertex_request.given_counts(settings)


def address_of(settings: BackendSettings) -> dict[str, Any]:
    """Enough of the settings to find a job again, and nothing that could be a secret."""
    return {name: value for name, value in json.loads(settings.to_json()).items() if name in _ADDRESS_FIELDS}
