"""The public base of an experiment tracker, and how one travels as an execution property."""

from __future__ import annotations

import json
import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from typing_extensions import Self

from tfx_flock import jsonable
from tfx_flock.errors import ConfigError
from tfx_flock.jsonable import Json, JsonObject
from tfx_flock.storage.notes import Point

MAX_LISTENERS = 10


@dataclass(frozen=True)
class TrackedRun:
    """A search, one of its trials, or a training. docs/tracking.md has the values of each field."""

    id: str
    """The same after a resume or a retry. It has only letters, digits and `-`."""
    kind: Literal["search", "trial", "training"]
    name: str
    parameters: Mapping[str, Json]
    started: float
    parent_id: str | None = None
    status: str = "running"
    ended: float | None = None
    results: Mapping[str, str | float] = field(default_factory=dict)
    artifacts: Mapping[str, str] = field(default_factory=dict)


class Listener:
    """The base of an experiment tracker. Override any of its methods, which one thread of the step calls in turn.

    A call that raises is made again later, and never fails the step.
    """

    tfx_flock_arguments: tuple[Sequence[object], Mapping[str, object]]
    """Those of its constructor, from which a pipeline's step makes it again."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        made = super().__new__(cls)
        object.__setattr__(made, "tfx_flock_arguments", (args, kwargs))  # A subclass may be a frozen dataclass.
        return made

    def on_start(self, run: TrackedRun) -> None:
        """Comes first. It comes again for a run that a resumed or retried step goes on with."""

    def on_metrics(self, run: TrackedRun, points: Sequence[Point]) -> None:
        """The next points of the run's learning curves, each with a `step`, a `time` and a dict of `metrics`."""

    def on_end(self, run: TrackedRun) -> None:
        """The run now has its `status` and `results`, and any parameters that a trial has declared on its way."""


@dataclass(frozen=True)
class _Recipe:
    """How to make a listener again."""

    kind: str
    args: list[Json]
    kwargs: JsonObject


def checked(listeners: object) -> list[Listener]:
    is_list = isinstance(listeners, list | tuple) and len(listeners) <= MAX_LISTENERS
    if isinstance(listeners, list | tuple) and is_list and all(isinstance(each, Listener) for each in listeners):
        return list(listeners)
    raise ConfigError(f"listeners=...: it must be a list of up to {MAX_LISTENERS} Listeners, such as [MLflow()].")


def encode(listeners: object) -> str | None:
    """Its errors show no values, which may be credentials."""
    recipes = []
    for listener in checked(listeners):
        kind, (args, kwargs) = type(listener), listener.tfx_flock_arguments
        if "<locals>" in kind.__qualname__:
            raise ConfigError(f"listeners: the step cannot import {kind.__name__}. Define it at a file's top level.")
        try:
            recipe = {"kind": f"{kind.__module__}:{kind.__qualname__}", "args": args, "kwargs": kwargs}
            recipes.append(json.dumps(recipe, default=os.fspath, sort_keys=True))
        except (TypeError, ValueError):
            raise ConfigError(
                f"listeners: the step makes {kind.__name__} again from its arguments, so they must be JSON. "
                "Make clients and the like in on_start."
            ) from None
    return f"[{', '.join(recipes)}]" if recipes else None


def decode(text: str, say: Callable[[str], None]) -> list[Listener]:
    """One that cannot be made is left out, with a warning."""
    listeners = []
    for recipe in jsonable.load(list[_Recipe], json.loads(text or "[]")):
        try:
            kind = pkgutil.resolve_name(recipe.kind)
            if not issubclass(kind, Listener):
                raise TypeError("it is no Listener")
            listeners.append(kind(*recipe.args, **recipe.kwargs))
        except Exception as error:
            say(f"WARNING: the step goes without the listener {recipe.kind}, which cannot be made here: {error!r:.300}")
    return listeners
