"""Keeps a keras-tuner `Tuner` to its own directory, and lets it tune tf_keras models beside Keras 3."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import types
from collections.abc import Iterator
from typing import Any

import keras
import keras_tuner
import tf_keras
from keras_tuner.src.engine import base_tuner, tuner_utils

BaseTuner = base_tuner.BaseTuner
SaveBestEpoch = tuner_utils.SaveBestEpoch


@contextlib.contextmanager
def confined_to(directory: str) -> Iterator[None]:
    """Tuners built inside use `directory`, whatever they were given.

    The constructor deletes or reloads its directory, so moving a tuner afterwards is too late.
    """
    original = BaseTuner.__init__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def construct(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        call.arguments.update(directory=directory, project_name="search")
        original(*call.args, **call.kwargs)

    BaseTuner.__init__ = construct
    try:
        yield
    finally:
        BaseTuner.__init__ = original


def accept_both_kerases(tuner: Any) -> None:
    """With Keras 3 installed, stock `isinstance` checks reject tf_keras models and histories."""
    histories = types.SimpleNamespace(History=(keras.callbacks.History, tf_keras.callbacks.History))
    tuner_utils.keras = types.SimpleNamespace(callbacks=histories)
    if getattr(type(tuner), "_try_build", None) is keras_tuner.Tuner._try_build:
        tuner._try_build = functools.partial(_try_build, tuner)


def _try_build(tuner: Any, hp: Any) -> Any:
    # Keras 3 collects garbage here, so the stock second collection is left out.
    keras.backend.clear_session()
    tf_keras.backend.clear_session()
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
