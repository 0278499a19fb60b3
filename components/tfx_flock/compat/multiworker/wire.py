"""Sends bytes from the chief to every worker, through the strategy's own connections."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops

_T = TypeVar("_T")

EXACT_VARIABLE = "TFX_FLOCK_EXACT"
# TensorFlow counts its own keys up from 1.
_GROUP_KEY = _FIRST_INSTANCE_KEY = 2**30
_FIRST_MESSAGE_WORDS = 4096


def must_be_exact() -> bool:
    return os.environ.get(EXACT_VARIABLE, "").strip().lower() not in ("0", "false", "no", "off")


def spans_workers(strategy: Any) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) and strategy.extended._in_multi_worker_mode()


def is_chief(strategy: Any) -> bool:
    return bool(strategy.extended._id_in_cluster == 0)


def host(strategy: Any) -> Any:
    return tf.device(f"{strategy.extended._worker_device}/device:CPU:0")


def broadcast(strategy: Any, data: Any) -> Any:
    """The chief's string tensor, on every worker. A short one takes a single message."""
    with host(strategy):
        size = tf.strings.length(data)
        words = tf.io.decode_raw(tf.strings.join([data, tf.strings.substr("\0\0\0", 0, -size % 4)]), tf.int32)
        padded = tf.concat([[size], words, tf.zeros([_FIRST_MESSAGE_WORDS], tf.int32)], 0)
        first = _send(strategy, padded[:_FIRST_MESSAGE_WORDS], _FIRST_MESSAGE_WORDS)
        size = first[0]
        left = (size + 3) // 4 + 1 - _FIRST_MESSAGE_WORDS
        rest = tf.cond(
            left > 0, lambda: _send(strategy, words[_FIRST_MESSAGE_WORDS - 1 :], left), lambda: tf.zeros([0], tf.int32)
        )
        with tf.control_dependencies([rest]):
            if is_chief(strategy):
                return tf.identity(data)
            # No op turns numbers back into one string quickly.
            received = tf.numpy_function(lambda array: array.tobytes(), [tf.concat([first[1:], rest], 0)], tf.string)
            return tf.strings.substr(tf.ensure_shape(received, []), 0, size)


def agree(strategy: Any, decide: Callable[[], _T]) -> _T:
    """What `decide` returns on the chief, which must be JSON. Every worker must call this at the same point."""
    text = json.dumps(decide()) if is_chief(strategy) else ""
    decided: _T = json.loads(_traced_broadcast(strategy)(tf.constant(text)).numpy())
    return decided


@functools.cache
def _traced_broadcast(strategy: Any) -> Any:
    return tf.function(lambda data: broadcast(strategy, data), input_signature=[tf.TensorSpec([], tf.string)])


def _send(strategy: Any, words: Any, count: Any) -> Any:
    group = {
        "group_size": strategy.extended._num_workers,
        "group_key": _GROUP_KEY,
        # A key is tied to one shape, so each message takes a new one, also inside a traced loop.
        "instance_key": _last_instance_key().assign_add(1),
    }
    if is_chief(strategy):
        return tf.raw_ops.CollectiveBcastSendV2(input=words, **group)
    return tf.raw_ops.CollectiveBcastRecvV2(T=tf.int32, shape=[count], **group)


@functools.cache
def _last_instance_key() -> Any:
    with tf.init_scope(), tf.device("CPU:0"):  # `tf.Variable` would be mirrored inside a scope.
        return resource_variable_ops.ResourceVariable(_FIRST_INSTANCE_KEY, trainable=False)
