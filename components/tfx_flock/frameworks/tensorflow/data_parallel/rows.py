"""Counts, cuts, compares and packs the rows of a batch."""

from __future__ import annotations

import functools
import itertools
from typing import TypeAlias

import tensorflow as tf

from tfx_flock.compat.names import DataParallel

Batch: TypeAlias = object
"""Tensors of any kind, in any nest of tuples and dicts."""
BatchSpec: TypeAlias = object
"""The same nest, of their `tf.TypeSpec`s."""

COUNT = tf.TensorSpec([], tf.int32)


def count(batch: Batch) -> tf.Tensor:
    return _length(next(leaf for leaf in tf.nest.flatten(batch) if tf.is_tensor(leaf)))


def are_even(batch: Batch) -> tf.Tensor:
    """Whether all its parts have one length."""
    lengths = tf.stack([_length(leaf) for leaf in tf.nest.flatten(batch) if tf.is_tensor(leaf)])
    return tf.reduce_all(lengths == lengths[0])


def bounds(total: tf.Tensor, part: tf.Tensor | int, parts: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Of one of several parts of about one size. Rounded up, so that the first has a row of any batch."""
    return (total * part + parts - 1) // parts, (total * (part + 1) + parts - 1) // parts


def cut(batch: Batch, spec: BatchSpec, start: tf.Tensor, stop: tf.Tensor) -> Batch:
    """Those rows, as a batch of `spec`."""
    return tf.nest.map_structure(functools.partial(_cut, start, stop), batch, spec)


def some(batch: Batch, start: int, stop: int) -> Batch:
    """Those rows, of a batch that is repeated as often as it takes."""
    return next(iter(tf.data.Dataset.from_tensor_slices(batch).repeat().skip(start).batch(stop - start)))


def digest(batch: Batch) -> tf.Tensor:
    """Two numbers that differ for another batch."""
    tensors = [part for part in tf.nest.flatten(batch, expand_composites=True) if part is not None]
    each = tf.concat([tf.fingerprint(tf.reshape(part, [1, -1])) for part in tensors], 1)
    return tf.bitcast(tf.reshape(tf.fingerprint(each), [2, 4]), tf.int32)


def pack(batch: Batch) -> tf.Tensor:
    tensors = tf.nest.flatten(batch, expand_composites=True)
    return tf.io.serialize_tensor([tf.io.serialize_tensor(part) for part in tensors if part is not None])


def unpack(data: tf.Tensor, spec: BatchSpec) -> Batch:
    parts, position = tf.io.parse_tensor(data, tf.string), itertools.count()

    def parse(part: tf.TensorSpec) -> tf.Tensor:
        return tf.ensure_shape(tf.io.parse_tensor(parts[next(position)], part.dtype), part.shape)

    return tf.nest.map_structure(
        lambda leaf: tf.nest.map_structure(parse, leaf, expand_composites=True) if is_tensor(leaf) else None, spec
    )


def resized(spec: BatchSpec, size: int | None) -> BatchSpec:
    """For batches of that many rows."""

    def resize(leaf: tf.TypeSpec) -> tf.TypeSpec:
        has_rows = is_tensor(leaf) and leaf.shape.rank
        return DataParallel.batch.of(DataParallel.unbatch.of(leaf)())(size) if has_rows else leaf

    return tf.nest.map_structure(resize, spec)


def known_size(spec: BatchSpec) -> int | None:
    first = next(leaf for leaf in tf.nest.flatten(spec) if is_tensor(leaf))
    return first.shape[0] if first.shape.rank else None


def of_one_replica(spec: BatchSpec) -> BatchSpec:
    return tf.nest.map_structure(lambda leaf: DataParallel.value_specs.of(leaf, [leaf])[0], spec)


def for_replicas(spec: BatchSpec, devices: int) -> BatchSpec:
    per_replica = DataParallel.per_replica_spec.get()
    return tf.nest.map_structure(lambda leaf: per_replica(*[leaf] * devices) if is_tensor(leaf) else leaf, spec)


def on_replicas(parts: list[Batch]) -> Batch:
    per_replica = DataParallel.per_replica.get()
    return tf.nest.map_structure(lambda *leaves: None if leaves[0] is None else per_replica(leaves), *parts)


def is_tensor(spec: tf.TypeSpec) -> bool:
    return isinstance(spec, tf.TensorSpec | tf.SparseTensorSpec | tf.RaggedTensorSpec)


def _length(leaf: tf.Tensor) -> tf.Tensor:
    return tf.cast(leaf.nrows() if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0], tf.int32)


def _cut(start: tf.Tensor, stop: tf.Tensor, leaf: tf.Tensor | None, spec: tf.TypeSpec) -> tf.Tensor | None:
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
