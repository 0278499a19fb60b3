"""Cuts each Keras `fit` and `evaluate` down to a few batches, for a rehearsal."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType

import keras
import tensorflow as tf
import tf_keras

from tfx_flock.compat.names import AutoGraph
from tfx_flock.compat.patching import Patch, together, wrapping
from tfx_flock.frameworks.keras import fits


def install(batches: int) -> Patch:
    # TensorFlow 2.16 would spend 20 s on converting tf_keras's own source, which later releases leave alone.
    rules = (*AutoGraph.rules.get(), AutoGraph.leave_alone.get()("tf_keras"))
    patches = [AutoGraph.rules.patched(rules), wrapping(tf.data.Dataset, "cache", _cache_in_memory)]
    for library in (keras, tf_keras):
        patches.append(wrapping(library.Model, "fit", functools.partial(_fit, library, batches)))
        patches.append(wrapping(library.Model, "evaluate", functools.partial(_evaluate, batches)))
    return together(*patches)


def _fit(
    library: ModuleType,
    batches: int,
    original: Callable[..., object],
    model: keras.Model,
    *args: object,
    **kwargs: object,
) -> object:
    """A callback stops it, so that the user's own epochs and steps still reach Keras's checks."""

    def stop(batch: int, logs: object = None) -> None:
        model.stop_training |= batch + 1 >= batches

    def end_epoch(epoch: int, logs: object = None) -> None:
        ended.append(epoch)
        model.stop_training = len(ended) >= epochs

    call = inspect.signature(original).bind(model, *args, **kwargs)
    # If only some epochs validate, one of each kind runs.
    epochs = 1 if call.arguments.get("validation_freq", 1) == 1 else 2
    ended: list[int] = []
    callbacks = fits.callbacks_in(call.arguments)
    stopper = library.callbacks.LambdaCallback(on_train_batch_end=stop, on_epoch_end=end_epoch)
    steps = min(call.arguments.get("validation_steps") or batches, batches)
    call.arguments.update(callbacks=[*callbacks, stopper], validation_freq=epochs, validation_steps=steps)
    return original(*call.args, **call.kwargs)


def _evaluate(batches: int, original: Callable[..., object], *args: object, **kwargs: object) -> object:
    call = inspect.signature(original).bind(*args, **kwargs)
    call.arguments["steps"] = min(call.arguments.get("steps") or batches, batches)
    return original(*call.args, **call.kwargs)


def _cache_in_memory(
    original: Callable[..., tf.data.Dataset], dataset: tf.data.Dataset, *_args: object, **_kwargs: object
) -> tf.data.Dataset:
    """The real step would otherwise read a file that holds only these few batches."""
    return original(dataset)
