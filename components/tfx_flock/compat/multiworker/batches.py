"""Gives several workers the batches that one process would get.

Upstream, each worker reads the data itself and keeps a part. Rows are then lost and repeated unless all read
the very same stream, and one unseeded shuffle, in NumPy or anywhere else, is enough to break that. So here the
chief alone reads, and every replica takes its rows of the chief's batch.
"""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import tensorflow as tf
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import collective_all_reduce_strategy, distribute_utils, input_lib, values

from tfx_flock.compat.multiworker import wire
from tfx_flock.compat.patching import wrap
from tfx_flock.errors import ConfigError

COUNT = tf.TensorSpec([], tf.int32)
_POLICY = tf.data.experimental.AutoShardPolicy
_LARGE_BATCH_BYTES = 16 * 2**20


def install() -> None:
    wrap(collective_all_reduce_strategy.CollectiveAllReduceExtended, "_experimental_distribute_dataset", _distribute)


def _distribute(original: Callable[..., Any], extended: Any, dataset: Any, options: Any) -> Any:
    strategy = extended._container_strategy()
    if not (wire.spans_workers(strategy) and wire.must_be_exact() and tf.executing_eagerly()):
        return original(extended, dataset, options)
    is_divided_by_user = dataset.options().experimental_distribute.auto_shard_policy in (_POLICY.OFF, _POLICY.FILE)
    has_scalars = any(spec.shape.rank == 0 for spec in tf.nest.flatten(dataset.element_spec) if _is_tensor(spec))
    if is_divided_by_user or has_scalars:
        return original(extended, dataset, options)
    shards = (int(part._index) for part in parts_of(dataset) if type(part).__name__ == "_ShardDataset")
    outline = [int(dataset.cardinality()), *shards]
    if outline != (chiefs := wire.agree(strategy, lambda: outline)):
        raise ConfigError(
            f"This worker's dataset is not the chief's: its length and shard numbers are {outline}, not {chiefs}. "
            "Give every worker all the data, which is then divided for you. To divide it yourself, "
            "use strategy.distribute_datasets_from_function, or set the dataset's auto_shard_policy to OFF."
        )
    return SharedDataset(strategy, dataset if wire.is_chief(strategy) else dataset.take(0), outline[0])


def parts_of(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs():
        yield from parts_of(source)


def _is_tensor(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec | tf.SparseTensorSpec | tf.RaggedTensorSpec)


class _Spec(tf.TypeSpec):  # type: ignore[misc]
    """Lets a dataset or an iterator be an argument of a `tf.function`."""

    strategies: ClassVar[dict[int, Any]] = {}

    def __init__(self, strategy_id: int, source: Any) -> None:
        self._strategy_id, self._source = strategy_id, source

    @property
    def value_type(self) -> type:
        return SharedDataset if isinstance(self._source, tf.data.DatasetSpec) else SharedIterator

    @property
    def _component_specs(self) -> Any:
        return self._source

    def _serialize(self) -> tuple[int, Any]:
        return self._strategy_id, self._source

    def _to_components(self, value: _Shared) -> Any:
        return value._source

    def _from_components(self, source: Any) -> Any:
        return self.value_type(self.strategies[self._strategy_id], source)


class _Shared:
    def __init__(self, strategy: Any, source: Any, cardinality: int = tf.data.UNKNOWN_CARDINALITY) -> None:
        self._strategy, self._source, self._cardinality = strategy, source, cardinality
        _Spec.strategies[id(strategy)] = strategy

    @property
    def _type_spec(self) -> _Spec:
        return _Spec(id(self._strategy), self._source._type_spec)

    @functools.cached_property
    def element_spec(self) -> Any:
        local = len(self._strategy.extended.worker_devices)
        return tf.nest.map_structure(
            lambda spec: values.PerReplicaSpec(*[spec] * local) if _is_tensor(spec) else spec,
            _replica_spec(self._strategy, self._source.element_spec),
        )


class SharedDataset(_Shared, input_lib.DistributedDataset):  # type: ignore[misc]
    def __iter__(self) -> SharedIterator:
        return SharedIterator(self._strategy, iter(self._source))


class SharedIterator(_Shared, tf.distribute.DistributedIterator, tf.__internal__.CompositeTensor):  # type: ignore[misc]
    def __iter__(self) -> SharedIterator:
        return self

    def __next__(self) -> Any:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def get_next(self, name: str | None = None) -> Any:
        return self.next_with_whole()[0] if tf.executing_eagerly() else self._next()[0]

    def next_with_whole(self) -> tuple[Any, Any, Any]:
        """This worker's shares of the next batch, the whole batch if this is the chief, and its number of rows."""
        divided, whole, rows, size = _traced_next(self)
        if size.numpy() > _LARGE_BATCH_BYTES:
            _warn_of_large_batches()
        return divided, whole, rows

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def get_next_as_optional(self) -> Any:
        (data, own), optional = self._receive(), tf.experimental.Optional
        return tf.cond(
            data != "",
            lambda: optional.from_value(self._unpack(data, own)[0]),
            lambda: optional.empty(self.element_spec),
        )

    def _next(self) -> tuple[Any, Any, Any, Any]:
        data, own = self._receive()

        def run_out() -> Any:
            return iter(tf.data.Dataset.from_tensors("").take(0)).get_next()

        with wire.host(self._strategy):
            data = tf.cond(data != "", lambda: data, run_out)
        with tf.control_dependencies([data]):
            return *self._unpack(data, own), tf.strings.length(data)

    def _receive(self) -> tuple[Any, Any]:
        """The other workers' rows as bytes, which are empty when the data has ended. The chief gets its batch too."""
        if not wire.is_chief(self._strategy):
            return wire.broadcast(self._strategy, tf.constant("")), None
        with wire.host(self._strategy):
            own = self._source.get_next_as_optional()
            data = tf.cond(own.has_value(), lambda: self._pack(own.get_value()), lambda: tf.constant(""))
            return wire.broadcast(self._strategy, data), own

    def _pack(self, batch: Any) -> Any:
        rows = row_count(batch)
        sent = tf.nest.map_structure(functools.partial(_slice, self._bounds(rows, 1)[0], rows), batch, self._sent_spec)
        tensors = [rows, *tf.nest.flatten(sent, expand_composites=True)]
        return tf.io.serialize_tensor([tf.io.serialize_tensor(part) for part in tensors if part is not None])

    def _parse(self, data: Any) -> tuple[Any, Any]:
        parts, position = tf.io.parse_tensor(data, tf.string), itertools.count()

        def parse(spec: Any) -> Any:
            return tf.ensure_shape(tf.io.parse_tensor(parts[next(position)], spec.dtype), spec.shape)

        return parse(COUNT), tf.nest.map_structure(
            lambda spec: tf.nest.map_structure(parse, spec, expand_composites=True) if _is_tensor(spec) else None,
            self._sent_spec,
        )

    def _unpack(self, data: Any, own: Any) -> tuple[Any, Any, Any]:
        with wire.host(self._strategy):
            if own is None:
                (rows, batch), whole = self._parse(data), None
                missing = self._bounds(rows, 1)[0]
            else:
                batch = whole = own.get_value()
                rows, missing = row_count(batch), 0
            specs = _replica_spec(self._strategy, self._source.element_spec)
            shares = [
                tf.nest.map_structure(functools.partial(_slice, start - missing, stop - missing), batch, specs)
                for start, stop in itertools.pairwise(self._bounds(rows, wire.number(self._strategy)))
            ]
        divided = tf.nest.map_structure(
            lambda *leaves: None if leaves[0] is None else distribute_utils.regroup(leaves, always_wrap=True), *shares
        )
        return divided, whole, rows

    def _bounds(self, rows: Any, worker: int) -> list[Any]:
        """Of that worker's replicas. Rounded up, so that the first replica has a row of any batch."""
        local, replicas = len(self._strategy.extended.worker_devices), self._strategy.num_replicas_in_sync
        return [(rows * (worker * local + replica) + replicas - 1) // replicas for replica in range(local + 1)]

    @property
    def _sent_spec(self) -> Any:
        return tf.nest.map_structure(lambda spec: with_rows(spec, None), self._source.element_spec)


_traced_next = tf.function(SharedIterator._next, autograph=False)


def row_count(batch: Any) -> Any:
    leaf = next(leaf for leaf in tf.nest.flatten(batch) if tf.is_tensor(leaf))
    return tf.cast(leaf.nrows() if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0], tf.int32)


def with_rows(spec: Any, rows: int | None) -> Any:
    return spec._unbatch()._batch(rows) if _is_tensor(spec) and spec.shape.rank else spec


def _replica_spec(strategy: Any, specs: Any) -> Any:
    """A batch size that is known and divides evenly stays known, as stateful layers need."""

    def divide(spec: Any) -> Any:
        if isinstance(spec, structure.NoneTensorSpec) or not spec.shape.rank:
            return spec
        rows, odd = divmod(spec.shape[0] or 0, strategy.num_replicas_in_sync)
        return with_rows(spec, rows if rows and not odd else None)

    return tf.nest.map_structure(divide, specs)


def _slice(start: Any, stop: Any, leaf: Any, spec: Any) -> Any:
    if leaf is None:
        return None
    if isinstance(leaf, tf.SparseTensor):
        others = leaf.dense_shape[1:]
        corner, size = tf.cast([start], tf.int64), tf.cast([stop - start], tf.int64)
        rows = tf.sparse.slice(leaf, tf.concat([corner, tf.zeros_like(others)], 0), tf.concat([size, others], 0))
        return spec._from_components([rows.indices, rows.values, tf.concat([size, others], 0)])
    rows = leaf[start:stop]
    if isinstance(leaf, tf.RaggedTensor):
        return spec._from_components(tf.nest.flatten(rows, expand_composites=True))
    return tf.ensure_shape(rows, spec.shape)


@functools.cache
def _warn_of_large_batches() -> None:
    logging.getLogger(__name__).warning(
        "The chief sends over %d MB to every worker at each step. For each worker to read its own files instead, "
        "use tfx_flock.training.dataset, or set the dataset's auto_shard_policy to FILE.",
        _LARGE_BATCH_BYTES // 2**20,
    )
