"""The one table of backends. A cloud's SDK is imported only when its backend is connected."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import TypeVar, cast

from tfx_flock.backends import kubernetes, local, vertex
from tfx_flock.backends.job import Backend
from tfx_flock.backends.kubernetes.settings import Kubernetes
from tfx_flock.backends.local.settings import Local
from tfx_flock.backends.vertex import stock_config
from tfx_flock.backends.vertex.settings import Vertex
from tfx_flock.errors import ConfigError
from tfx_flock.jsonable import JsonObject
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.settings.base import parse_object, suggest

_S = TypeVar("_S", bound=BackendSettings)


class _Entry:
    """One backend's row in the table."""

    def __init__(self, settings: type[_S], connect: Callable[[_S], Backend]) -> None:
        self.settings: type[BackendSettings] = settings
        self.connect = cast(Callable[[BackendSettings], Backend], connect)


BACKENDS = {
    "local": _Entry(Local, local.connect),
    "vertex": _Entry(Vertex, vertex.connect),
    "kubernetes": _Entry(Kubernetes, kubernetes.connect),
}


def choose(given: str | None, custom_config: str | None, kind: str) -> BackendSettings:
    """The `backend` argument, or else the stock Vertex keys, or else this machine."""
    if given:
        return parse(given)
    config = json.loads(custom_config or "null")
    return (stock_config.vertex_settings(config, kind) if isinstance(config, dict) else None) or Local()


def parse(text: str) -> BackendSettings:
    return _entry(str(parse_object(text, "backend").get("backend"))).settings.from_json(text)


def connect(settings: BackendSettings) -> Backend:
    return _entry(type(settings).__name__.lower()).connect(settings)


def address_of(settings: BackendSettings) -> JsonObject:
    """Enough of the settings to find a job again, and nothing that could be a secret."""
    required = [field.name for field in fields(settings) if field.default is field.default_factory is MISSING]
    wanted = ("backend", *required, *settings.ADDRESS)
    return {name: value for name, value in json.loads(settings.to_json()).items() if name in wanted}


def _entry(name: str) -> _Entry:
    if name not in BACKENDS:
        raise ConfigError(f'The backend\'s JSON has "backend": {name!r}. {suggest(name, BACKENDS)}')
    return BACKENDS[name]
