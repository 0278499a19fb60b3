"""What differs when Keras 3 runs on JAX or PyTorch."""

from __future__ import annotations

import os

import keras
import tensorflow as tf
import tf_keras

VARIABLE = "KERAS_BACKEND"


def of(model: object) -> str:
    """`tensorflow`, `jax` or `torch`."""
    return "tensorflow" if isinstance(model, tf_keras.layers.Layer) else str(keras.backend.backend())


def strategy_of(model: keras.Model) -> tf.distribute.Strategy | None:
    return getattr(model, "distribute_strategy", None)


def attach_state(model: keras.Model) -> None:
    """On JAX, an epoch keeps the numbers outside of the variables. After this, its next step takes them from there."""
    if of(model) == "jax":
        model.jax_state_sync()


def warning_if_set_late(is_in_process: bool) -> str | None:
    wanted, actual = os.environ.get(VARIABLE), keras.backend.backend()
    if not wanted or wanted == actual:
        return None
    fix = f"Give the component's backend env={{{VARIABLE!r}: {wanted!r}}}."
    if is_in_process:
        fix = "Set it before Python starts."
    return (
        f"WARNING: Keras runs on {actual}, although your code sets {VARIABLE}={wanted}. TFX imports Keras before "
        f"your module, so that comes too late. {fix}"
    )
