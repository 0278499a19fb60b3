"""Saves a round trip for each message of a traced step.

TensorFlow gives each run of an all-reduce a new key, which the other workers must first ask the chief about. It does
so because workers may trace at different times. Ours trace a step together, so its messages can keep their keys.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import cross_device_utils

from tfx_flock.compat.patching import patched, wrapping


def kept() -> contextlib.AbstractContextManager[None]:
    """For the graph that is being traced. Every worker must trace it at the same point."""
    step = tf.compat.v1.get_default_graph()

    def all_reduce(original: Callable[..., Any], launcher: Any, input_tensor: Any, *args: Any, **kwargs: Any) -> Any:
        # A key is tied to one shape, and a nested function may be called from two places at once.
        if tf.compat.v1.get_default_graph() is not step or not input_tensor.shape.is_fully_defined():
            return original(launcher, input_tensor, *args, **kwargs)
        with patched(launcher, "_use_unique_instance_key", lambda: False):
            return original(launcher, input_tensor, *args, **kwargs)

    return wrapping(cross_device_utils.CollectiveReplicaLauncher, "all_reduce", all_reduce)
