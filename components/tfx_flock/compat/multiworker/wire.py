"""Sends bytes between the workers, through the strategy's own connections."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops

_T = TypeVar("_T")

EXACT_VARIABLE = "TFX_FLOCK_EXACT"
# TensorFlow counts its own keys up from 1.
_GROUP_KEY = _FIRST_INSTANCE_KEY = 2**30
_LEAST_WORDS = 4096
_FIRST_GATHER_WORDS = 64
_KEY_NAME = "tfx_flock_message_key"


def must_be_exact() -> bool:
    return os.environ.get(EXACT_VARIABLE, "").strip().lower() not in ("0", "false", "no", "off")


def spans_workers(strategy: Any) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) and strategy.extended._in_multi_worker_mode()


def number(strategy: Any) -> int:
    return int(strategy.extended._id_in_cluster)


def is_chief(strategy: Any) -> bool:
    return number(strategy) == 0


def host(strategy: Any) -> Any:
    return tf.device(f"{strategy.extended._worker_device}/device:CPU:0")


def broadcast(strategy: Any, data: Any) -> Any:
    """The chief's string tensor, on every worker. One that is about as long as the last takes a single message."""
    with host(strategy):
        size = tf.strings.length(data)
        words = tf.io.decode_raw(tf.strings.join([data, tf.strings.substr("\0\0\0", 0, -size % 4)]), tf.int32)
        key, room = tf.unstack(_counter("channel", (_FIRST_INSTANCE_KEY, _LEAST_WORDS)).read_value())
        padding = tf.zeros([tf.maximum(room - tf.size(words), 0)], tf.int32)
        first = _send(strategy, key, tf.concat([[size], words[:room], padding], 0), room + 1)
        size = first[0]
        needed = (size + 3) // 4
        rest = tf.cond(
            needed > room,
            lambda: _send(strategy, _new_key(), words[room:], needed - room),
            lambda: tf.zeros([0], tf.int32),
        )

        def resize() -> Any:
            # A key is tied to one shape. Using it again saves asking the chief about it.
            channel = _counter("channel", (_FIRST_INSTANCE_KEY, _LEAST_WORDS))
            return channel.assign([_new_key(), tf.maximum(needed + needed // 16, _LEAST_WORDS)])[0]

        fits = (needed <= room) & (room <= tf.maximum(2 * needed, _LEAST_WORDS))
        with tf.control_dependencies([rest, tf.cond(fits, lambda: key, resize)]):
            if is_chief(strategy):
                return tf.identity(data)
            # No op turns numbers back into one string quickly.
            received = tf.numpy_function(_as_bytes, [first, rest], tf.string)
            return tf.ensure_shape(received, [])


def _as_bytes(first: Any, rest: Any) -> bytes:
    return b"".join([first[1:], rest])[: first[0]]


def agree(strategy: Any, decide: Callable[[], _T]) -> _T:
    """What `decide` returns on the chief, which must be JSON. Every worker must call this at the same point."""
    text = json.dumps(decide()) if is_chief(strategy) else ""
    decided: _T = json.loads(_traced_broadcast(strategy)(tf.constant(text)).numpy())
    return decided


def gather(strategy: Any, data: bytes) -> list[bytes]:
    """Every worker's bytes, the chief's first. Every worker must call this at the same point."""
    head = np.array([number(strategy), len(data)], np.int32).tobytes()
    words = _FIRST_GATHER_WORDS
    while True:
        sent = np.frombuffer((head + data)[: 4 * words].ljust(4 * words, b"\0"), np.int32)
        rows = sorted(_traced_gather(strategy)(tf.constant(sent)).numpy(), key=lambda row: row[0])
        if (needed := 2 + (max(int(row[1]) for row in rows) + 3) // 4) <= words:
            return [row[2:].tobytes()[: row[1]] for row in rows]
        words = needed


@functools.cache
def _traced_gather(strategy: Any) -> Any:
    def exchange(words: Any) -> Any:
        with host(strategy):
            return tf.raw_ops.CollectiveGatherV2(input=words[None], ordering_token=[], **_group(strategy, _new_key()))

    return tf.function(exchange, input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False)


@functools.cache
def _traced_broadcast(strategy: Any) -> Any:
    return tf.function(
        lambda data: broadcast(strategy, data), input_signature=[tf.TensorSpec([], tf.string)], autograph=False
    )


def _new_key() -> Any:
    """Also inside a traced loop."""
    return _counter("last", _FIRST_INSTANCE_KEY).assign_add(1)


def _group(strategy: Any, key: Any) -> dict[str, Any]:
    return {"group_size": strategy.extended._num_workers, "group_key": _GROUP_KEY, "instance_key": key}


def _send(strategy: Any, key: Any, words: Any, count: Any) -> Any:
    group = _group(strategy, key)
    if is_chief(strategy):
        return tf.raw_ops.CollectiveBcastSendV2(input=words, **group)
    return tf.raw_ops.CollectiveBcastRecvV2(T=tf.int32, shape=[count], **group)


def is_ours(variable: Any) -> bool:
    """Every process counts its own messages, so no checkpoint may hold that count."""
    return str(getattr(variable, "_handle_name", "")).startswith(_KEY_NAME)


@functools.cache
def _counter(name: str, first: int | tuple[int, int]) -> Any:
    with tf.init_scope(), tf.device("CPU:0"):  # `tf.Variable` would be mirrored inside a scope.
        return resource_variable_ops.ResourceVariable(first, trainable=False, name=f"{_KEY_NAME}_{name}")
