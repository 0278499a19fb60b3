"""The workers of a multi-worker strategy, and messages between them through its own connections."""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf

from tfx_flock.compat.names import Tracing
from tfx_flock.frameworks.tensorflow.tracing import UNSAVED_PREFIX
from tfx_flock.recovery.collective import Collective

# TensorFlow counts its own keys up from 1.
_GROUP_KEY = _FIRST_INSTANCE_KEY = 2**30
_LEAST_WORDS = 4096
_FIRST_GATHER_WORDS = 64


class StrategyWorkers(Collective):
    """The workers of a MultiWorkerMirroredStrategy that spans several."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.devices = len(strategy.extended.worker_devices)
        """The number on each worker."""
        self.size = strategy.num_replicas_in_sync // self.devices
        self._task = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])
        has_chief = "chief" in strategy.cluster_resolver.cluster_spec().jobs
        self.rank = self._task.task + (has_chief and self._task.job != "chief")
        words = tf.TensorSpec([None], tf.int32)
        self._traced_gather = tf.function(self._gather, input_signature=[words], autograph=False)

    def on_host(self) -> tf.device:
        return tf.device(self._task.replace(device_type="CPU", device_index=0).to_string())

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        head = np.array([self.rank, len(data)], np.int32).tobytes()
        words = _FIRST_GATHER_WORDS
        while True:
            sent = np.frombuffer((head + data)[: 4 * words].ljust(4 * words, b"\0"), np.int32)
            rows = sorted(self._traced_gather(tf.constant(sent)).numpy(), key=lambda row: row[0])
            if (needed := 2 + (max(int(row[1]) for row in rows) + 3) // 4) <= words:
                return [row[2:].tobytes()[: row[1]] for row in rows]
            words = needed

    def gather_numbers(self, numbers: tf.Tensor) -> tf.Tensor:
        """A row for each worker, by rank. It keeps one key for each length, which saves asking the chief about it."""
        with self.on_host():
            own, key = tf.concat([[self.rank], numbers], 0)[None], _FIRST_INSTANCE_KEY - numbers.shape[0]
            each = tf.raw_ops.CollectiveGatherV2(input=own, ordering_token=[], **self._group(key))
            each = tf.ensure_shape(each, [self.size, own.shape[1]])
            return tf.gather(each[:, 1:], tf.argsort(each[:, 0]))

    def broadcast_tensor(self, data: tf.Tensor) -> tf.Tensor:
        """The chief's string tensor, on every worker. One that is about as long as the last takes a single message."""
        with self.on_host():
            size = tf.strings.length(data)
            words = tf.io.decode_raw(tf.strings.join([data, tf.strings.substr("\0\0\0", 0, -size % 4)]), tf.int32)
            channel = _variable("channel", (_FIRST_INSTANCE_KEY, _LEAST_WORDS))
            key, room = tf.unstack(channel.read_value())
            padding = tf.zeros([tf.maximum(room - tf.size(words), 0)], tf.int32)
            first = self._send(key, tf.concat([[size], words[:room], padding], 0), room + 1)
            needed = (first[0] + 3) // 4
            rest = tf.cond(
                needed > room,
                lambda: self._send(_new_key(), words[room:], needed - room),
                lambda: tf.zeros([0], tf.int32),
            )

            def resize() -> tf.Tensor:
                # A key is tied to one shape. Using it again saves asking the chief about it.
                return channel.assign([_new_key(), tf.maximum(needed + needed // 16, _LEAST_WORDS)])[0]

            fits = (needed <= room) & (room <= tf.maximum(2 * needed, _LEAST_WORDS))
            with tf.control_dependencies([rest, tf.cond(fits, lambda: key, resize)]):
                if self.rank == 0:
                    return tf.identity(data)
                # No op turns numbers back into one string quickly.
                return tf.ensure_shape(tf.numpy_function(_as_bytes, [first, rest], tf.string), [])

    def _gather(self, words: tf.Tensor) -> tf.Tensor:
        with self.on_host():
            return tf.raw_ops.CollectiveGatherV2(input=words[None], ordering_token=[], **self._group(_new_key()))

    def _send(self, key: tf.Tensor, words: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        if self.rank == 0:
            return tf.raw_ops.CollectiveBcastSendV2(input=words, **self._group(key))
        return tf.raw_ops.CollectiveBcastRecvV2(T=tf.int32, shape=[count], **self._group(key))

    def _group(self, key: tf.Tensor) -> dict[str, object]:
        return {"group_size": self.size, "group_key": _GROUP_KEY, "instance_key": key}


def _as_bytes(first: np.ndarray, rest: np.ndarray) -> bytes:
    return b"".join([first[1:], rest])[: first[0]]


def _new_key() -> tf.Tensor:
    """Also inside a traced loop."""
    return _variable("last", _FIRST_INSTANCE_KEY).assign_add(1)


@functools.cache
def _variable(name: str, first: int | tuple[int, int]) -> tf.Variable:
    with tf.init_scope(), tf.device("CPU:0"):  # `tf.Variable` would be mirrored inside a scope.
        return Tracing.plain_variable.get()(first, trainable=False, name=f"{UNSAVED_PREFIX}_{name}")


def spanned_by(strategy: tf.distribute.Strategy | None) -> StrategyWorkers | None:
    return _spanned_by(strategy) if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) else None


@functools.cache
def _spanned_by(strategy: tf.distribute.Strategy) -> StrategyWorkers | None:
    """Asked once, since inside a step the strategy may claim to have one replica."""
    has_peers = strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)
    return StrategyWorkers(strategy) if has_peers else None


def of(model: object) -> Collective:
    """The workers that hold this Keras model."""
    return spanned_by(getattr(model, "distribute_strategy", None)) or Collective()
