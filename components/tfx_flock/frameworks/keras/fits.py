"""Intercepts every Keras `fit` in this process, in either Keras and in any thread."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TypeAlias, cast

import keras
import tensorflow as tf
import tf_keras

from tfx_flock.compat import table
from tfx_flock.compat.patching import Patch, together, wrapping
from tfx_flock.errors import JobError
from tfx_flock.frameworks.tensorflow import workers

History: TypeAlias = keras.callbacks.History
Model: TypeAlias = keras.Model
Hook = Callable[..., None]


@dataclass
class Fit:
    """One call of `model.fit` that has not started."""

    model: Model
    library: ModuleType
    arguments: dict[str, object]
    """They may be changed before `run`."""
    run: Callable[[], History]
    on_train_begin: Callable[[keras.callbacks.CallbackList, Callable[[], None]], None] | None = None
    """Stands in for the first such call in the fit's thread. It gets the list, and the call that it replaces."""

    @property
    def callbacks(self) -> list[keras.callbacks.Callback]:
        return callbacks_in(self.arguments)

    @property
    def dataset(self) -> tf.data.Dataset | None:
        given = self.arguments.get("x")
        return given if isinstance(given, tf.data.Dataset) else None

    @property
    def epochs(self) -> range:
        first, total = (cast(int, self.arguments.get(*each)) for each in (("initial_epoch", 0), ("epochs", 1)))
        return range(int(first), int(total))


Handler = Callable[[Fit], History]
"""Stands in for each outermost `fit`."""

_running: dict[int, Fit] = {}
"""By thread."""


def callbacks_in(arguments: Mapping[str, object]) -> list[keras.callbacks.Callback]:
    """Keras takes one, a nested list, or a CallbackList."""
    given = arguments.get("callbacks")
    return [each for each in tf.nest.flatten(getattr(given, "callbacks", given)) if each is not None]


def intercept(patches: table.Patches, handle: Handler) -> None:
    for row in (table.KERAS, table.TF_KERAS):
        patches.install(row, handle)


def patch_set_of(model: Model) -> table.PatchSet:
    return table.TF_KERAS if isinstance(model, tf_keras.layers.Layer) else table.KERAS


@contextlib.contextmanager
def guarding(patches: table.Patches, row: table.PatchSet, model: Model) -> Iterator[None]:
    """Around a hook of ours. Several workers would fall out of step after a fault, so for them it is an error."""
    is_alone = workers.of(model).size == 1
    with patches.guarding(row) if is_alone else contextlib.nullcontext():
        yield
    if not is_alone and (problem := patches.problem(row)) and not patches.is_switched_off(row):
        raise JobError(f"Several workers cannot go on without the patch set {row.name!r}, as {problem}.")


def is_in_fit() -> bool:
    """Whether this thread is."""
    return threading.get_ident() in _running


def are_concurrent() -> bool:
    """Whether several threads are in a fit."""
    return len(_running) > 1


def in_keras(patches: table.Patches, handle: Handler) -> Patch:
    if keras.backend.backend() not in ("tensorflow", "jax", "torch"):
        raise NotImplementedError(f"Keras runs on {keras.backend.backend()}")
    return _intercepting(keras, patches, handle)


def in_tf_keras(patches: table.Patches, handle: Handler) -> Patch:
    return _intercepting(tf_keras, patches, handle)


def numbers(logs: object) -> dict[str, float]:
    found = {}
    for name, value in logs.items() if isinstance(logs, Mapping) else ():
        with contextlib.suppress(TypeError, ValueError):
            found[str(name)] = float(value)
    return found


def _intercepting(library: ModuleType, patches: table.Patches, handle: Handler) -> Patch:
    def fit(original: Callable[..., History], model: Model, *args: object, **kwargs: object) -> History:
        call = None
        if not (is_in_fit() or patches.problem(patch_set_of(model))):
            with contextlib.suppress(TypeError, ValueError, OverflowError):  # Keras has its own words for these.
                bound = inspect.signature(original).bind(model, *args, **kwargs)
                given = Fit(model, library, bound.arguments, lambda: original(*bound.args, **bound.kwargs))
                call = given if given.epochs else None
        if call is None:
            return original(model, *args, **kwargs)
        _running[threading.get_ident()] = call
        try:
            return handle(call)
        finally:
            del _running[threading.get_ident()]

    return together(
        wrapping(library.Model, "fit", fit), wrapping(library.callbacks.CallbackList, "on_train_begin", _on_train_begin)
    )


def _on_train_begin(original: Hook, callbacks: keras.callbacks.CallbackList, *args: object, **kwargs: object) -> None:
    fit = _running.get(threading.get_ident())
    if fit and fit.on_train_begin and getattr(callbacks, "model", None) in (fit.model, None):
        replacement, fit.on_train_begin = fit.on_train_begin, None
        replacement(callbacks, lambda: original(callbacks, *args, **kwargs))
    else:
        original(callbacks, *args, **kwargs)
