"""Lets `jax.distributed.initialize()` find its peers with no arguments, and notices if it is never called."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType

import keras

from tfx_flock.compat.patching import Patch, on_import, wrapping
from tfx_flock.compat.table import Patches
from tfx_flock.frameworks.group import Group

_COLLECTIVES = "jax_cpu_collectives_implementation"
_COMPILED = "/jax/core/compile/backend_compile_duration"


def install(_patches: Patches, group: Group) -> Patch:
    return on_import("jax", lambda jax: _watching(jax, group))


@contextlib.contextmanager
def _watching(jax: ModuleType, group: Group) -> Iterator[None]:
    is_watching = True

    def initialize(original: Callable[..., None], *args: object, **kwargs: object) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        for name, value in {"num_processes": group.placement.size, "process_id": group.placement.rank}.items():
            if given.get(name) is None:
                given[name] = value
        if jax.config.values.get(_COLLECTIVES) == "none":  # Older releases cannot otherwise reduce across CPUs.
            jax.config.update(_COLLECTIVES, "gloo")
        original(**given)
        # Keras makes each process's copy of the first weights from that process's own draws.
        group.join(draws_apart=keras.backend.backend() != "jax")

    def on_event(event: str, *_: object, **__: object) -> None:
        if is_watching and event == _COMPILED and not group.has_joined:
            group.warn(
                "JAX has begun to compute without its peers, so whatever it trains is a SEPARATE MODEL on each worker. "
                "Call jax.distributed.initialize() first, and shard each batch over jax.devices()."
            )

    jax.monitoring.register_event_duration_secs_listener(on_event)  # JAX has no public way to remove one.
    try:
        with wrapping(jax.distributed, "initialize", initialize):
            yield
    finally:
        is_watching = False
