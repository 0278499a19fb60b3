"""Gives several workers the batches that one process would get.

Upstream, each worker reads the data itself and keeps a part. Rows are then lost and repeated unless all read
the very same stream, and one unseeded shuffle, in NumPy or anywhere else, is enough to break that. So here the
chief alone reads, and every replica takes its rows of the chief's batch.
"""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from tfx_flock.compat import composite
from tfx_flock.compat.names import DataParallel
from tfx_flock.errors import ConfigError
from tfx_flock.frameworks.tensorflow import datasets, workers
from tfx_flock.frameworks.tensorflow.data_parallel import must_be_exact

Batch: TypeAlias = object
"""Tensors of any kind, in any nest of tuples and dicts."""
BatchSpec: TypeAlias = object
"""The same nest, of their `tf.TypeSpec`s."""

COUNT = tf.TensorSpec([], tf.int32)
_POLICY = tf.data.experimental.AutoShardPolicy
_LARGE_BATCH_BYTES = 16 * 2**20


def distribute(
    original: Callable[..., tf.distribute.DistributedDataset],
    strategy: tf.distribute.Strategy,
    dataset: tf.data.Dataset,
    options: tf.distribute.InputOptions | None = None,
) -> tf.distribute.DistributedDataset:
    peers = workers.spanned_by(strategy)
    if not (peers and must_be_exact() and tf.executing_eagerly()):
        return original(strategy, dataset, options)
    is_divided_by_user = dataset.options().experimental_distribute.auto_shard_policy in (_POLICY.OFF, _POLICY.FILE)
    has_scalars = any(spec.shape.rank == 0 for spec in tf.nest.flatten(dataset.element_spec) if _is_tensor(spec))
    if is_divided_by_user or has_scalars:
        return original(strategy, dataset, options)
    shards = (part for part in datasets.parts_of(dataset) if isinstance(part, DataParallel.shard.get()))
    outline = [int(dataset.cardinality()), *(int(DataParallel.shard_index.of(shard)) for shard in shards)]
    if outline != (chiefs := peers.broadcast(list[int], lambda: outline)):
        raise ConfigError(
            f"This worker's dataset is not the chief's: its length and shard numbers are {outline}, not {chiefs}. "
            "Give every worker all the data, which is then divided for you. To divide it yourself, "
            "use strategy.distribute_datasets_from_function, or set the dataset's auto_shard_policy to OFF."
        )
    return SharedDataset(strategy, dataset if peers.rank == 0 else dataset.take(0), outline[0])


class _Shared(composite.Wrapper):
    """A dataset or an iterator whose `source` only the chief reads."""

    @functools.cached_property
    def element_spec(self) -> BatchSpec:
        per_replica, devices = DataParallel.per_replica_spec.get(), self._workers.devices
        return tf.nest.map_structure(
            lambda spec: per_replica(*[spec] * devices) if _is_tensor(spec) else spec, self._replica_spec
        )

    @property
    def _workers(self) -> workers.StrategyWorkers:
        found = workers.spanned_by(self.strategy)
        assert found
        return found

    @property
    def _replica_spec(self) -> BatchSpec:
        """A batch size that is known and divides evenly stays known, as stateful layers need."""

        def divide(spec: tf.TypeSpec) -> tf.TypeSpec:
            if not _is_tensor(spec) or not spec.shape.rank:
                return spec
            rows, odd = divmod(spec.shape[0] or 0, self._workers.size * self._workers.devices)
            return with_rows(spec, rows if rows and not odd else None)

        return tf.nest.map_structure(divide, self.source.element_spec)


class SharedDataset(_Shared, composite.DistributedDataset):  # type: ignore[misc]
    """A distributed dataset of the chief's batches."""

    def __iter__(self) -> SharedIterator:
        return SharedIterator(self.strategy, iter(self.source))


class SharedIterator(_Shared, tf.distribute.DistributedIterator, composite.CompositeTensor):  # type: ignore[misc]
    """An iterator that gives each replica its rows of the chief's next batch."""

    def __iter__(self) -> SharedIterator:
        return self

    def __next__(self) -> Batch:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def get_next(self, name: str | None = None) -> Batch:
        return self.next_with_whole()[0] if tf.executing_eagerly() else self._next()[0]

    def next_with_whole(self) -> tuple[Batch, Batch, tf.Tensor]:
        """This worker's parts of the next batch, the whole batch if this is the chief, and its number of rows."""
        divided, whole, rows, size = _traced_next(self)
        if size.numpy() > _LARGE_BATCH_BYTES:
            _warn_of_large_batches()
        return divided, whole, rows

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def get_next_as_optional(self) -> tf.experimental.Optional:
        (data, own), optional = self._receive(), tf.experimental.Optional
        return tf.cond(
            data != "",
            lambda: optional.from_value(self._unpack(data, own)[0]),
            lambda: optional.empty(self.element_spec),
        )

    def _next(self) -> tuple[Batch, Batch, tf.Tensor, tf.Tensor]:
        data, own = self._receive()

        def run_out() -> tf.Tensor:
            return iter(tf.data.Dataset.from_tensors("").take(0)).get_next()

        with self._workers.on_host():
            data = tf.cond(data != "", lambda: data, run_out)
        with tf.control_dependencies([data]):
            return *self._unpack(data, own), tf.strings.length(data)

    def _receive(self) -> tuple[tf.Tensor, tf.experimental.Optional | None]:
        """The other workers' rows as bytes, which are empty when the data has ended. The chief gets its batch too."""
        if self._workers.rank:
            return self._workers.broadcast_tensor(tf.constant("")), None
        with self._workers.on_host():
            own = self.source.get_next_as_optional()
            data = tf.cond(own.has_value(), lambda: self._pack(own.get_value()), lambda: tf.constant(""))
            return self._workers.broadcast_tensor(data), own

    def _pack(self, batch: Batch) -> tf.Tensor:
        rows = row_count(batch)
        sent = tf.nest.map_structure(functools.partial(_slice, self._bounds(rows, 1)[0], rows), batch, self._sent_spec)
        tensors = [rows, *tf.nest.flatten(sent, expand_composites=True)]
        return tf.io.serialize_tensor([tf.io.serialize_tensor(part) for part in tensors if part is not None])

    def _parse(self, data: tf.Tensor) -> tuple[tf.Tensor, Batch]:
        parts, position = tf.io.parse_tensor(data, tf.string), itertools.count()

        def parse(spec: tf.TensorSpec) -> tf.Tensor:
            return tf.ensure_shape(tf.io.parse_tensor(parts[next(position)], spec.dtype), spec.shape)

        return parse(COUNT), tf.nest.map_structure(
            lambda spec: tf.nest.map_structure(parse, spec, expand_composites=True) if _is_tensor(spec) else None,
            self._sent_spec,
        )

    def _unpack(self, data: tf.Tensor, own: tf.experimental.Optional | None) -> tuple[Batch, Batch, tf.Tensor]:
        with self._workers.on_host():
            if own is None:
                (rows, batch), whole = self._parse(data), None
                missing = self._bounds(rows, 1)[0]
            else:
                batch = whole = own.get_value()
                rows, missing = row_count(batch), 0
            parts = [
                tf.nest.map_structure(
                    functools.partial(_slice, start - missing, stop - missing), batch, self._replica_spec
                )
                for start, stop in itertools.pairwise(self._bounds(rows, self._workers.rank))
            ]
        per_replica = DataParallel.per_replica.get()
        divided = tf.nest.map_structure(lambda *leaves: None if leaves[0] is None else per_replica(leaves), *parts)
        return divided, whole, rows

    def _bounds(self, rows: tf.Tensor, worker: int) -> list[tf.Tensor]:
        """Of that worker's replicas. Rounded up, so that the first replica has a row of any batch."""
        local, replicas = self._workers.devices, self._workers.size * self._workers.devices
        return [(rows * (worker * local + replica) + replicas - 1) // replicas for replica in range(local + 1)]

    @property
    def _sent_spec(self) -> BatchSpec:
        return tf.nest.map_structure(lambda spec: with_rows(spec, None), self.source.element_spec)


_traced_next = tf.function(SharedIterator._next, autograph=False)  # noqa: SLF001


def row_count(batch: Batch) -> tf.Tensor:
    leaf = next(leaf for leaf in tf.nest.flatten(batch) if tf.is_tensor(leaf))
    return tf.cast(leaf.nrows() if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0], tf.int32)


def with_rows(spec: tf.TypeSpec, rows: int | None) -> tf.TypeSpec:
    if not (_is_tensor(spec) and spec.shape.rank):
        return spec
    return DataParallel.batch.of(DataParallel.unbatch.of(spec)())(rows)


def of_one_replica(spec: BatchSpec) -> BatchSpec:
    return tf.nest.map_structure(lambda leaf: DataParallel.value_specs.of(leaf, [leaf])[0], spec)


def _is_tensor(spec: tf.TypeSpec) -> bool:
    return isinstance(spec, tf.TensorSpec | tf.SparseTensorSpec | tf.RaggedTensorSpec)


def _slice(start: tf.Tensor, stop: tf.Tensor, leaf: tf.Tensor | None, spec: tf.TypeSpec) -> tf.Tensor | None:
    if leaf is None:
        return None
    if isinstance(leaf, tf.SparseTensor):
        others = leaf.dense_shape[1:]
        corner, size = tf.cast([start], tf.int64), tf.cast([stop - start], tf.int64)
        rows = tf.sparse.slice(leaf, tf.concat([corner, tf.zeros_like(others)], 0), tf.concat([size, others], 0))
        return DataParallel.from_components.of(spec)([rows.indices, rows.values, tf.concat([size, others], 0)])
    rows = leaf[start:stop]
    if isinstance(leaf, tf.RaggedTensor):
        return DataParallel.from_components.of(spec)(tf.nest.flatten(rows, expand_composites=True))
    return tf.ensure_shape(rows, spec.shape)


@functools.cache
def _warn_of_large_batches() -> None:
    logging.getLogger(__name__).warning(
        "The chief sends over %d MB to every worker at each step. For each worker to read its own files instead, "
        "use tfx_flock.training.dataset, or set the dataset's auto_shard_policy to FILE.",
        _LARGE_BATCH_BYTES // 2**20,
    )
