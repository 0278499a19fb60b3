"""From a backend's settings to the backend. A cloud's SDK is imported only when it is used."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tfx_flock.errors import ConfigError
from tfx_flock.jobs.job import Backend
from tfx_flock.jobs.local import LocalBackend
from tfx_flock.settings.backend import BackendSettings, Local
from tfx_flock.settings.base import parse_object, suggest

_KINDS: dict[str, type[BackendSettings]] = {"local": Local}


def parse(text: str) -> BackendSettings:
    kind = str(parse_object(text, "backend").get("backend"))
    if kind not in _KINDS:
        raise ConfigError(f'The backend\'s JSON has "backend": {kind!r}. {suggest(kind, _KINDS)}')
    return _KINDS[kind].from_json(text)


def connect(settings: BackendSettings) -> Backend:
    assert isinstance(settings, Local)
    return LocalBackend(settings)


def check_reachable(settings: BackendSettings, uris: Iterable[str]) -> None:
    """Raises ConfigError for a path that the job's replicas could not open."""


def address_of(settings: BackendSettings) -> dict[str, Any]:
    return {"backend": "local"}


def link(settings: BackendSettings, name: str) -> str | None:
    return None
