"""A backend's settings with its fallbacks: the choices that a step has for each of its jobs."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import cast

from tfx_flock.backends import table
from tfx_flock.backends.job import Job
from tfx_flock.errors import ConfigError
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.settings.base import WEEK

_OF_THE_STEP = ("timeout", "fallbacks", "fallback_after")


def choices(settings: BackendSettings) -> list[BackendSettings]:
    """The settings themselves, and then each fallback in full. Each has the step's timeout, and those after it."""
    found = [settings]
    for index, given in enumerate(settings.fallbacks or (), 1):
        with naming(index):
            rest = (settings.fallbacks or ())[index:]
            choice = _completed(settings, cast(Mapping[str, object], given))
            wait = settings.fallback_after if rest else None
            found.append(replace(choice, timeout=settings.timeout, fallbacks=rest, fallback_after=wait))
    return found


def check(settings: BackendSettings, job: Job) -> None:
    """Raises ConfigError unless every choice could run this job, at a price that is known."""
    first = table.connect(settings).capacity()
    for index, choice in enumerate(choices(settings)):
        with naming(index):
            backend = table.connect(choice)
            if not (own := backend.capacity()).is_remote and index:
                raise ConfigError("It must be a cluster, and not Local().")
            if own.workers_per_replica != first.workers_per_replica or own.given_counts != first.given_counts:
                raise ConfigError(
                    "Every job of a step has the same replicas. Give it the backend's own trials_per_replica, "
                    "and the same counts in any worker_pool_specs."
                )
            if own.has_reduction_server and not first.has_reduction_server:
                raise ConfigError("It has a Reduction Server, and the backend itself has none. Remove it.")
            if (choice.hourly_price is None) != (settings.hourly_price is None):
                raise ConfigError("A price is not inherited. Give the backend and each fallback an hourly_price.")
            choice.hourly_cost(backend.machines(job))
            backend.render(job)


def with_variables(settings: BackendSettings, env: Mapping[str, str], secret_env: Mapping[str, str]) -> BackendSettings:
    """With what the step's own pod was given, in every choice."""
    first, *rest = (choice.with_variables(env, secret_env) for choice in choices(settings))
    return replace(first, fallbacks=[replace(each, fallbacks=None, fallback_after=None) for each in rest])


@contextlib.contextmanager
def naming(index: int) -> Iterator[None]:
    """Has an error say which of the choices it is about."""
    try:
        yield
    except ConfigError as error:
        if index:
            raise ConfigError(f"In fallbacks[{index - 1}]: {error}") from None
        raise


def _completed(settings: BackendSettings, given: Mapping[str, object]) -> BackendSettings:
    if (
        given.get("fallbacks")
        or given.get("fallback_after")
        or given.get("timeout", WEEK) not in (WEEK, settings.timeout)
    ):
        raise ConfigError(f"{', '.join(_OF_THE_STEP)} hold for the whole step. Give them on the backend itself.")
    own = json.loads(settings.to_json())
    inherited = {name: value for name, value in own.items() if name not in (*_OF_THE_STEP, "hourly_price")}
    # Whole settings name their backend, and inherit nothing.
    return table.parse(json.dumps(given if "backend" in given else {**inherited, **given}))
