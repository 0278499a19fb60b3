"""Tells the kinds of state apart that a loop may give."""

from __future__ import annotations

import keras
import tensorflow as tf

from tfx_flock.frameworks.jax import arrays as jax_arrays
from tfx_flock.frameworks.keras import variables
from tfx_flock.frameworks.loops import stateful, trees


def is_tensorflows(state: object) -> bool:
    """Whether it holds TensorFlow's variables, whose loops `keras.custom_loops` saves."""
    for _, part in trees.walk(state, ""):
        if _holds_tensorflows(part):
            return True
        if jax_arrays.is_array(part):  # A loop may ask at every step, about thousands of these.
            return False
    return False


def is_restored_in_place(state: object) -> bool:
    return stateful.is_stateful(state)


def _holds_tensorflows(part: object) -> bool:
    if isinstance(part, tf.Variable | tf.Module | tf.train.Checkpoint):
        return True
    return keras.backend.backend() == "tensorflow" and variables.is_or_holds_variables(part)
