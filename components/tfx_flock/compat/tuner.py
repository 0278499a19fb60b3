"""Keeps a keras-tuner `Tuner` to its own directory, and lets it tune tf_keras models beside Keras 3."""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import keras_tuner
import tensorflow as tf
import tf_keras
from keras_tuner.src.engine import base_tuner, tuner_utils

from tfx_flock.compat.patching import patched, wrapping

BaseTuner = base_tuner.BaseTuner
SaveBestEpoch = tuner_utils.SaveBestEpoch
_HOOKS = [name for name in dir(tf_keras.callbacks.Callback) if name.startswith("on_")]


def confined_to(directory: str) -> contextlib.AbstractContextManager[None]:
    """Tuners built inside use `directory`, whatever they were given.

    The constructor deletes or reloads its directory, so moving a tuner afterwards is too late.
    """
    numbers = itertools.count()

    def construct(original: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments.update(directory=directory, project_name=f"search-{next(numbers)}")
        original(*call.args, **call.kwargs)

    return wrapping(BaseTuner, "__init__", construct)


@contextlib.contextmanager
def accepting_both_kerases() -> Iterator[None]:
    """With Keras 3 installed, stock code rejects tf_keras models and histories, and gives them Keras 3 callbacks."""
    histories = types.SimpleNamespace(History=(keras.callbacks.History, tf_keras.callbacks.History))
    with (
        patched(tuner_utils, "keras", types.SimpleNamespace(callbacks=histories)),
        patched(keras_tuner.Tuner, "_try_build", _try_build),
        wrapping(tf_keras.callbacks.CallbackList, "__init__", _list_callbacks),
    ):
        yield


def watching_best_epochs(tell: Callable[[Any, float], None]) -> contextlib.AbstractContextManager[None]:
    """`tell` gets the model and its value, which is infinite if no epoch's logs have had the objective."""

    def save(original: Any, saver: Any) -> None:
        original(saver)
        tell(saver.model, float(saver.best_value))

    return wrapping(SaveBestEpoch, "_save_model", save)


def _list_callbacks(original: Any, self: Any, callbacks: Any = None, *args: Any, **kwargs: Any) -> None:
    """Here and not in `fit`, as a model may override that and drive the callbacks itself."""
    original(self, [_for_tf_keras(callback) for callback in tf.nest.flatten(callbacks or [])], *args, **kwargs)


def _for_tf_keras(callback: Any) -> Any:
    if not isinstance(callback, keras.callbacks.Callback):
        return callback
    # Only hooks that do something: tf_keras slows down for any batch hook.
    base = keras.callbacks.Callback
    wanted = [
        n for n in _HOOKS if n in vars(callback) or getattr(type(callback), n, None) is not getattr(base, n, None)
    ]
    methods = {name: staticmethod(getattr(callback, name)) for name in (*wanted, "set_model", "set_params")}
    return type(type(callback).__name__, (tf_keras.callbacks.Callback,), {**methods, "adapted": callback})()


def _try_build(tuner: Any, hp: Any) -> Any:
    keras.backend.clear_session()
    tf_keras.backend.clear_session()
    gc.collect()
    model = _build(tuner, hp)
    if not isinstance(model, keras.Model | tf_keras.Model):
        raise keras_tuner.errors.FatalTypeError(
            f"The hypermodel's build function returned {model!r}. It must return a Keras 3 or tf_keras Model."
        )
    size = sum(math.prod(weight.shape) for weight in model.trainable_weights) if model.built else 0
    if tuner.max_model_size and size > tuner.max_model_size:
        raise keras_tuner.errors.FailedTrialError(
            f"The model has {size} parameters, and max_model_size is {tuner.max_model_size}."
        )
    return model


def _build(tuner: Any, hp: Any) -> Any:
    optimizer = tuner.optimizer
    if not type(optimizer).__module__.startswith("tf_keras"):
        return tuner._build_hypermodel(hp)
    # Stock code would copy this optimizer with Keras 3's serialiser.
    tuner.optimizer = None
    compile_args = tuner._override_compile_args

    def override(model: Any) -> None:
        copy = tf_keras.optimizers.deserialize(tf_keras.optimizers.serialize(optimizer))
        metrics = tuner.metrics or getattr(model.compiled_metrics, "_user_metrics", None)
        model.compile(optimizer=copy, loss=tuner.loss or model.loss, metrics=metrics)

    tuner._override_compile_args = override
    try:
        return tuner._build_hypermodel(hp)
    finally:
        tuner.optimizer, tuner._override_compile_args = optimizer, compile_args
