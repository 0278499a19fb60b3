"""Lets keras-tuner tune tf_keras models. With Keras 3 installed, it rejects them and gives them Keras 3's callbacks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace

import keras
import keras_tuner
import tensorflow as tf
import tf_keras
from keras_tuner.engine.tuner import maybe_distribute

from tfx_flock.compat.names import TfKerasSearch
from tfx_flock.compat.patching import Patch, together, wrapping
from tfx_flock.compat.table import Patches

_HOOKS = [name for name in dir(tf_keras.callbacks.Callback) if name.startswith("on_")]


def install(_patches: Patches) -> Patch:
    both = SimpleNamespace(
        backend=SimpleNamespace(clear_session=_clear_sessions),
        callbacks=SimpleNamespace(History=(keras.callbacks.History, tf_keras.callbacks.History)),
        models=SimpleNamespace(Model=(keras.Model, tf_keras.Model)),
        optimizers=keras.optimizers,
    )
    return together(
        TfKerasSearch.keras_of_tuner.patched(both),
        TfKerasSearch.keras_of_results.patched(both),
        TfKerasSearch.recompile.wrapping(_recompile),
        wrapping(tf_keras.callbacks.CallbackList, "__init__", _list_callbacks),
    )


def build_under(strategy: tf.distribute.Strategy, tuner: keras_tuner.Tuner) -> None:
    """Also where a subclass's `run_trial` builds the model itself."""

    def build(original: Callable[..., keras.Model], *args: object, **kwargs: object) -> keras.Model:
        with strategy.scope():
            return original(*args, **kwargs)

    tuner.distribution_strategy = strategy
    if tuner.hypermodel:
        tuner.hypermodel.build = functools.partial(build, tuner.hypermodel.build)


def _clear_sessions() -> None:
    keras.backend.clear_session()
    tf_keras.backend.clear_session()


def _recompile(original: Callable[..., None], tuner: keras_tuner.Tuner, model: keras.Model) -> None:
    """keras-tuner would copy a tf_keras optimizer with Keras 3's serialiser."""
    if not type(tuner.optimizer).__module__.startswith("tf_keras"):
        original(tuner, model)
        return
    with maybe_distribute(tuner.distribution_strategy):
        copy = tf_keras.optimizers.deserialize(tf_keras.optimizers.serialize(tuner.optimizer))
        metrics = tuner.metrics or TfKerasSearch.user_metrics.of(model.compiled_metrics, None)
        model.compile(optimizer=copy, loss=tuner.loss or model.loss, metrics=metrics)


def _list_callbacks(
    original: Callable[..., None], self: object, callbacks: object = None, *args: object, **kwargs: object
) -> None:
    """Here and not in `fit`, as a model may override that and drive the callbacks itself."""
    original(self, [_for_tf_keras(callback) for callback in tf.nest.flatten(callbacks or [])], *args, **kwargs)


def _for_tf_keras(callback: object) -> object:
    if not isinstance(callback, base := keras.callbacks.Callback):
        return callback
    # Only hooks that do something: tf_keras slows down for any batch hook.
    wanted = [
        n for n in _HOOKS if n in vars(callback) or getattr(type(callback), n, None) is not getattr(base, n, None)
    ]
    methods = {name: staticmethod(getattr(callback, name)) for name in (*wanted, "set_model", "set_params")}
    return type(type(callback).__name__, (tf_keras.callbacks.Callback,), {**methods, "adapted": callback})()
