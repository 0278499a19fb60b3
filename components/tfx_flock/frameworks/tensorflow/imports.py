"""Imports TFX once for a machine, with the Keras that the stock executor would have had."""

from __future__ import annotations

import functools
import gc
import importlib
import os
import sys

_VARIABLE = "TFX_FLOCK_KERAS"
_BACKEND = "TFX_FLOCK_KERAS_BACKEND"
_LEGACY = "TF_USE_LEGACY_KERAS"
_GCS_RETRIES = 62


def keras_of_tensorflow() -> str:
    """What `tf.keras` is here. TF_USE_LEGACY_KERAS cannot tell, as Transform sets it too late."""
    import tensorflow as tf

    return "tf_keras" if tf.keras.Model.__module__.startswith("tf_keras") else "keras"


def keras_environment() -> dict[str, str]:
    import keras

    backend = keras.backend.backend()
    return {_VARIABLE: keras_of_tensorflow(), **({} if backend == "tensorflow" else {_BACKEND: backend})}


@functools.cache
def preload() -> None:
    """Runs no TensorFlow op and no gRPC call, so the process can still fork."""
    if "tensorflow" not in sys.modules and _VARIABLE in os.environ:
        os.environ.pop(_LEGACY, None)
        if os.environ[_VARIABLE] == "tf_keras":
            os.environ[_LEGACY] = "1"
    if _BACKEND in os.environ:
        os.environ.setdefault("KERAS_BACKEND", os.environ[_BACKEND])
    # TensorFlow reads this as it is imported. With 32 s between tries, user code too waits out a long outage.
    os.environ.setdefault("GCS_RETRY_CONFIG_MAX_RETRIES", str(_GCS_RETRIES))
    # Collections during these imports find nothing, and take a third of the time.
    gc.disable()
    try:
        importlib.import_module("tensorflow").keras.Model  # noqa: B018 (settles the lazy `tf.keras`)
        importlib.import_module("tfx.v1")
        importlib.import_module("tf_keras")
    finally:
        gc.freeze()
        gc.enable()
