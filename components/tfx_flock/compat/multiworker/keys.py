"""Saves a round trip for each message of a traced step.

TensorFlow gives each run of an all-reduce a new key, which the other workers must first ask the chief about. A key can
serve again once its message has arrived, so we draw new ones only after a step has failed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import cross_device_utils

from tfx_flock.compat.patching import patched, wrapping


class Keys:
    def __init__(self) -> None:
        self._drawn: dict[object, Any] = {}

    def kept(self) -> contextlib.AbstractContextManager[None]:
        """For the graph that is being traced."""
        step = tf.compat.v1.get_default_graph()

        def all_reduce(
            original: Callable[..., Any], launcher: Any, input_tensor: Any, *args: Any, **kwargs: Any
        ) -> Any:
            # A key is tied to one shape, and a nested function may be called from two places at once.
            if tf.compat.v1.get_default_graph() is not step or not input_tensor.shape.is_fully_defined():
                return original(launcher, input_tensor, *args, **kwargs)
            find = functools.partial(self._key, object(), launcher)
            key = step.capture_call_time_value(find, tf.TensorSpec([], tf.int32))
            with patched(launcher, "_next_instance_key", lambda: key):
                return original(launcher, input_tensor, *args, **kwargs)

        return wrapping(cross_device_utils.CollectiveReplicaLauncher, "all_reduce", all_reduce)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A failed step can leave half of a message under its key, for the next step to find."""
        try:
            yield
        except BaseException:
            self._drawn.clear()
            raise

    def _key(self, message: object, launcher: Any) -> Any:
        if not tf.executing_eagerly():
            return launcher._next_instance_key()
        if message not in self._drawn:
            self._drawn[message] = launcher._next_instance_key()
        return self._drawn[message]
