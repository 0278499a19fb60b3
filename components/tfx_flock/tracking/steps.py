"""Has a step's listeners follow it from its start to its end, however it ends."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tfx_flock.jsonable import JsonObject
from tfx_flock.launch.step import Step, recorded
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.settings.base import Settings
from tfx_flock.storage.notes import Note
from tfx_flock.storage.run import State
from tfx_flock.tracking import delivery
from tfx_flock.tracking.delivery import Delivery, Sent
from tfx_flock.tracking.feeds import Feed
from tfx_flock.tracking.listener import Listener, TrackedRun

_CANCELLING_SECONDS = 3.0


def describe(step: Step, state: State, identity: str, settings: Settings, backend: BackendSettings) -> TrackedRun:
    """`identity` is what its retries share. `custom_config` and the backend's settings may hold secrets."""
    defaults, given = json.loads(type(settings)().to_json()), json.loads(settings.to_json())
    prefix = type(settings).__name__.lower()
    parameters: JsonObject = {f"{prefix}/{name}": value for name, value in given.items() if value != defaults.get(name)}
    for key in ("train_args", "eval_args", "tune_args"):
        parameters |= {f"{key}/{name}": value for name, value in json.loads(step.text(key) or "{}").items()}
    parameters["backend"] = type(backend).__name__
    name = _digest(f"{state} {identity}")
    return TrackedRun(name, "search" if step.kind == "tuner" else "training", step.title, parameters, time.time())


@contextlib.contextmanager
def tracked(
    listeners: Sequence[Listener], run: TrackedRun, make_feed: Callable[[], Feed], step: Step, state: State
) -> Iterator[None]:
    if not listeners:
        yield
        return
    deliveries = []
    for number, listener in enumerate(listeners):
        # Another listener, or one with another server, has been told nothing yet.
        recipe = json.dumps(listener.tfx_flock_arguments, default=lambda value: type(value).__name__, skipkeys=True)
        twins = sum(type(other) is type(listener) for other in listeners[:number])
        place = state.told(_digest(f"{run.id} {type(listener).__name__} {twins} {recipe}")).within(0)
        deliveries.append(Delivery(listener, make_feed(), run, Note(place, Sent), step.say))
    ended, seconds = replace(run, status="stopped"), _CANCELLING_SECONDS
    try:
        yield
        results = {name: value for (artifact,) in step.outputs.values() for name, value in recorded(artifact).items()}
        uris = {key: artifact.uri for key, (artifact,) in step.outputs.items()}
        ended, seconds = replace(run, status="completed", results=results, artifacts=uris), delivery.CLOSING_SECONDS
    except Exception as error:
        ended, seconds = replace(run, status="failed", results={"error": str(error)}), delivery.CLOSING_SECONDS
        raise
    finally:
        for each in deliveries:
            each.close(replace(ended, ended=time.time()), seconds)
        for each in deliveries:
            each.wait()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
