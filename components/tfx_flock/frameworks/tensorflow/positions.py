"""The ways in which a restarted fit gets back to its place in the data."""

from __future__ import annotations

import enum
import os

import numpy as np
import psutil
import tensorflow as tf

from tfx_flock.compat.names import Datasets, State
from tfx_flock.frameworks.tensorflow import datasets, graphs
from tfx_flock.processes import memory, resources
from tfx_flock.recovery import fingerprint

MAX_BYTES = 256 * 2**20
MAX_BUFFERED_ROWS = 100_000
_SEED_COUNTER = b"epoch_num_random_samples"
"""The key under which a shuffle saves how many orders it has drawn."""


class Way(enum.Enum):
    """How the place is found."""

    RESTORE = enum.auto()
    """From tf.data's own checkpoint of the iterator."""
    START_AFRESH = enum.auto()
    """Not at all: the rows are shuffled, and any order will do."""
    READ_PASS = enum.auto()
    """By reading the current pass again, as far as it had got."""
    READ_ALL = enum.auto()
    """By reading every pass again, since each depends on those before it."""


class Source:
    """The training or validation data of a fit, with the arguments that say how Keras reads it."""

    def __init__(self, data: object, shuffle: object, steps: object) -> None:
        self._data, self._shuffle, self._has_steps = data, shuffle, steps is not None
        self._dataset = data if isinstance(data, tf.data.Dataset) else None
        self._parts = list(datasets.parts_of(data)) if self._dataset is not None else []
        self._shuffles = [part for part in self._parts if isinstance(part, Datasets.shuffle.get())]
        self._has_global_seed = State.global_seed.get()() is not None
        self._can_capture: bool | None = None

    @property
    def has_order(self) -> bool:
        """False if another process is known to get the rows in another order."""
        if self._dataset is None:
            return self._has_global_seed or self._shuffle is not True or datasets.runs_python(self._data)
        drawn = (part for part in self._shuffles if part.cardinality() != 1)
        return all(map(datasets.is_seeded, drawn)) and not datasets.is_racy(self._dataset)

    @property
    def can_start_afresh(self) -> bool:
        """Whether it is shuffled, and a new pass cannot change how many steps the fit takes."""
        if self._dataset is None:
            return self._shuffle is True and not self._has_steps and hasattr(self._data, "__len__")
        is_mixed = datasets.is_racy(self._dataset) or any(part.cardinality() != 1 for part in self._shuffles)
        return is_mixed and (self._is_endless or (self._dataset.cardinality() >= 0 and not self._has_steps))

    @property
    def draws_for_each_pass(self) -> bool:
        """Whether a seeded shuffle moves on at the first batch of every pass."""
        is_shuffled = self._shuffle if self._dataset is None else any(map(datasets.is_seeded, self._parts))
        return bool(is_shuffled) and self.has_order

    def way(self) -> Way:
        """With no checkpoint of the iterator."""
        if not self.has_order and self.can_start_afresh:
            return Way.START_AFRESH
        return Way.READ_ALL if self.has_order and datasets.remembers(self._data, self._shuffle) else Way.READ_PASS

    def surroundings(self, iterator: object) -> str:
        """What a checkpoint of the iterator depends on: it holds file names, and a buffer for each core."""
        constants = (each for part in self._parts for each in datasets.constants_of(part) if each.dtype == tf.string)
        names = [np.asarray(each, object) for each in constants if graphs.has_values(each)]
        cores = [os.cpu_count(), resources.visible_cores()] if self.has_order or self._interleaves else []
        division = type(getattr(iterator, "division", None)).__name__
        return fingerprint.digest([fingerprint.digest_of_rows(names), tf.__version__, cores, division])

    def capture(self, iterator: object, is_between_epochs: bool, max_bytes: int) -> bytes | None:
        """A checkpoint of the iterator, if there is one that is exact and small."""
        if self._can_capture is None:
            self._can_capture = self._is_capturable()
        resource = Datasets.resource.of(_source_of(iterator), None)
        if not self._can_capture or resource is None or not _has_memory_to_spare():
            return None
        if is_between_epochs and not self._has_one_pass:  # The next pass may have begun.
            return None
        try:
            ignoring = tf.data.experimental.ExternalStatePolicy.IGNORE.value
            state = tf.raw_ops.SerializeIterator(resource_handle=resource, external_state_policy=ignoring)
            saved: bytes = tf.io.serialize_tensor(state).numpy()
        except tf.errors.OpError:  # Not every kind of dataset has checkpoints.
            saved = b""
        self._can_capture = 0 < len(saved) <= max_bytes
        # A shuffle that has just run out is left out, and its next pass would then have another order.
        is_whole = saved.count(_SEED_COUNTER) >= sum(map(datasets.is_seeded, self._parts))
        return saved if self._can_capture and (is_whole or not self.has_order) else None

    @property
    def _is_endless(self) -> bool:
        return self._dataset is not None and bool(self._dataset.cardinality() == tf.data.INFINITE_CARDINALITY)

    @property
    def _has_one_pass(self) -> bool:
        return self._dataset is not None and self._has_steps and bool(self._dataset.cardinality() < 0)

    @property
    def _interleaves(self) -> bool:
        return any("Interleave" in type(part).__name__ for part in self._parts)

    def _is_capturable(self) -> bool:
        if self._dataset is None or datasets.has_outside_state(self._dataset):
            return False
        if self.has_order and any(map(datasets.has_seeded_functions, self._parts)):
            return False
        if any(map(_mixes_data_that_ends, self._parts)):
            return False
        rows = 0
        for part in self._shuffles:
            size, length = int(Datasets.buffer_size.of(part)), int(part.cardinality())
            rows += min((each for each in (size, length) if each >= 0), default=MAX_BUFFERED_ROWS + 1)
        return rows <= MAX_BUFFERED_ROWS and not any(map(datasets.is_cache, self._parts))


def restore(iterator: object, saved: bytes) -> None:
    resource = Datasets.resource.of(_source_of(iterator))
    tf.raw_ops.DeserializeIterator(resource_handle=resource, serialized=tf.io.parse_tensor(saved, tf.variant))


def skip_batch(iterator: object) -> bool:
    """False if none was left."""
    if isinstance(iterator, tf.distribute.coordinator.PerWorkerValue):  # Whichever worker is free, as for a step.
        coordinator = tf.distribute.coordinator.ClusterCoordinator(tf.distribute.get_strategy())
        return bool(coordinator.schedule(_skip_remotely, args=(iterator,)).fetch())
    return next(_source_of(iterator), None) is not None


@tf.function(autograph=False)  # type: ignore[untyped-decorator]
def _skip_remotely(iterator: tf.data.Iterator) -> tf.Tensor:
    return iterator.get_next_as_optional().has_value()


def take_batch(iterator: object) -> tuple[object, object]:
    """The next batch, or None, and an iterator that gives the same to a step that was traced for this one."""
    if not isinstance(iterator, tf.data.Iterator) or (batch := next(iterator, None)) is None:
        return None, iterator
    variant = tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(batch))
    return batch, iter(tf.data.experimental.from_variant(variant, iterator.element_spec))


def _mixes_data_that_ends(part: tf.data.Dataset) -> bool:
    """Restored after one of its inputs has ended, `sample_from_datasets` never gives another row."""
    inputs = Datasets.inputs.of(part)()[1:] if "DirectedInterleave" in type(part).__name__ else ()
    return any(each.cardinality() != tf.data.INFINITE_CARDINALITY for each in inputs)


def _source_of(iterator: object) -> tf.data.Iterator:
    """This worker's own, which needs no other."""
    return getattr(iterator, "source", iterator)


def _has_memory_to_spare() -> bool:
    """Its size is known only afterwards. It is copied once, from buffers that are part of this process."""
    room = min(gauge.room() for gauge in memory.gauges(is_remote=True))
    return bool(room > min(2 * psutil.Process().memory_info().rss, 16 * MAX_BYTES))
