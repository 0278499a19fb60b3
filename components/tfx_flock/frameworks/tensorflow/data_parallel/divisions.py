"""The ways in which workers divide the work of reading a dataset. Each gives a worker its rows of every step."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfx_flock.frameworks.tensorflow.data_parallel import rows
from tfx_flock.frameworks.tensorflow.data_parallel.rows import Batch, BatchSpec
from tfx_flock.frameworks.tensorflow.dataset_ops import Op, Variant
from tfx_flock.frameworks.tensorflow.workers import StrategyWorkers

Records = tuple[tf.Tensor, ...]
"""A batch as it is before the dataset's functions have run, such as serialised examples or names of files."""

_PREFETCHED_STEPS = 2


class Share(NamedTuple):
    """What one worker has for one step."""

    own: Batch
    source: object
    """What `Division.whole` makes a whole batch from."""
    digest: tf.Tensor
    """The same on all workers if their rows belong together."""
    is_even: tf.Tensor
    has_more: tf.Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Division:
    """Every worker makes each whole batch, and takes its rows. This suits any dataset."""

    workers: StrategyWorkers
    spec: BatchSpec
    """Of a whole batch."""

    def shares(self, source: tf.data.Dataset) -> tf.data.Dataset:
        """A dataset with one element for each step."""
        return source

    def share(self, element: Batch) -> Share:
        return self._share(element, self.workers.rank, element, rows.digest(element))

    def whole(self, source: Batch) -> Batch:
        return source

    def part(self, batch: Batch, number: tf.Tensor | int) -> Batch:
        return self._cut(batch, *rows.bounds(rows.count(batch), number, self.workers.size))

    def _cut(self, batch: Batch, start: tf.Tensor, stop: tf.Tensor) -> Batch:
        return rows.cut(batch, rows.resized(self.spec, None), start, stop)

    def _share(self, batch: Batch, number: tf.Tensor | int, source: object, digest: tf.Tensor) -> Share:
        return Share(self.part(batch, number), source, digest, rows.are_even(batch), tf.constant(True))


@dataclasses.dataclass(frozen=True, eq=False)
class OwnFiles(Division):
    """Each worker makes whole batches from its own files, and uses each for as many steps as there are workers."""

    batch_size: int

    def shares(self, source: tf.data.Dataset) -> tf.data.Dataset:
        workers, no_digest = self.workers, tf.zeros(2, tf.int32)

        def in_parts(*parts: Batch) -> tf.data.Dataset:
            batch = _element(self.spec, parts)
            count, turns = rows.count(batch), (tf.range(workers.size) + workers.rank) % workers.size
            # A short batch gives fewer parts, and not smaller ones.
            starts, stops = rows.bounds(tf.maximum(count, self.batch_size), turns, workers.size)
            ranges = tf.boolean_mask(tf.stack([starts, tf.minimum(stops, count)], 1), starts < count)
            return tf.data.Dataset.from_tensor_slices(ranges).map(lambda each: share(batch, each[0], each[1]))

        def share(batch: Batch, start: tf.Tensor, stop: tf.Tensor) -> Share:
            return Share(self._cut(batch, start, stop), batch, no_digest, rows.are_even(batch), stop > start)

        def no_rows(*parts: Batch) -> tf.data.Dataset:
            zero = tf.constant(0)
            return tf.data.Dataset.from_tensors(share(_element(self.spec, parts), zero, zero)).repeat()

        own = source.flat_map(_as_it_is(in_parts))
        if source.cardinality() != tf.data.INFINITE_CARDINALITY:  # Another worker may have more.
            own = own.concatenate(source.take(1).flat_map(_as_it_is(no_rows)))
        return own.prefetch(_PREFETCHED_STEPS)

    def share(self, element: Share) -> Share:  # type: ignore[override]
        return element


@dataclasses.dataclass(frozen=True, eq=False)
class OwnRows(Division):
    """Every worker reads the same records, and runs the dataset's functions on its own rows of each batch."""

    ops: Sequence[Op]
    """Those that make a batch from records, in their order."""

    def shares(self, source: tf.data.Dataset) -> tf.data.Dataset:
        def own_rows(*records: tf.Tensor) -> tf.data.Dataset:
            count = rows.count(records)
            start, stop = rows.bounds(count, self.workers.rank, self.workers.size)
            first = tf.minimum(start, count - 1)  # No op makes a batch of no rows, so one is made and dropped.
            made = self._made(tuple(each[first : tf.maximum(stop, first + 1)] for each in records), any_size=True)

            def share(*parts: Batch) -> Share:
                own = self._cut(_element(self.spec, parts), tf.constant(0), stop - start)
                return Share(own, records, rows.digest(records), tf.constant(True), tf.constant(True))

            return made.take(1).map(_as_it_is(share))

        return source.flat_map(_as_it_is(own_rows)).prefetch(_PREFETCHED_STEPS)

    def share(self, element: Share) -> Share:  # type: ignore[override]
        return element

    def whole(self, source: Records) -> Batch:  # type: ignore[override]
        return self._made(source).get_single_element()

    def _made(self, records: Records, any_size: bool = False) -> tf.data.Dataset:
        """A dataset of one batch."""
        variant = tf.data.experimental.to_variant(tf.data.Dataset.from_tensor_slices(records))
        for op in self.ops:
            if any_size and op.kind == "batch":
                shapes = [[None, *shape[1:]] if shape.rank else shape for shape in op.arguments["output_shapes"]]
                size = tf.cast(rows.count(records), tf.int64)  # A larger batch would ask for rows after the last.
                variant = op.again(input_dataset=variant, batch_size=size, drop_remainder=False, output_shapes=shapes)
            else:
                variant = _in_parallel(op, variant) if op.kind == "map" else op.again(input_dataset=variant)
        return tf.data.experimental.from_variant(variant, rows.resized(self.spec, None) if any_size else self.spec)


@dataclasses.dataclass(frozen=True, eq=False)
class OwnBatches(OwnRows):
    """Every worker reads the same records, and makes one batch in N from them, which it uses for N steps.

    So a function that takes a whole batch gets one. Where the N are not all full, every worker makes each.
    """

    batch_size: int

    def shares(self, source: tf.data.Dataset) -> tf.data.Dataset:
        size, rank = self.workers.size, self.workers.rank

        def padded(*records: tf.Tensor) -> tuple[Records, tf.Tensor]:
            count = rows.count(records)
            return tuple(tf.gather(each, tf.range(self.batch_size) % count) for each in records), count

        def steps(group: Records, counts: tf.Tensor) -> tf.data.Dataset:
            is_full, digest = tf.reduce_sum(counts) == size * self.batch_size, rows.digest((group, counts))

            def records(number: tf.Tensor) -> Records:
                return tuple(each[number, : counts[number]] for each in group)

            def uses(number: tf.Tensor) -> tf.data.Dataset:
                repeated = self._made(records(number)).flat_map(_as_it_is(repeat))
                return repeated.take(tf.cast(tf.where(is_full, size, 1), tf.int64))

            def repeat(*parts: Batch) -> tf.data.Dataset:
                return tf.data.Dataset.from_tensors(_element(self.spec, parts)).repeat()

            def share(step: tf.Tensor, batch: Batch) -> Share:
                turn = tf.cast(step, tf.int32)
                # Where every worker makes the same batch, a function that draws may give each another.
                checked = tf.cond(is_full, lambda: digest, lambda: rows.digest((digest, batch)))
                return self._share(batch, tf.where(is_full, (turn + rank) % size, rank), records(turn), checked)

            numbers = tf.where(is_full, rank, tf.range(tf.size(counts)))[: tf.where(is_full, 1, size)]
            batches = tf.data.Dataset.from_tensor_slices(numbers).flat_map(_as_it_is(uses))
            return batches.enumerate().map(_as_it_is(share))

        groups = source.map(_as_it_is(padded)).batch(size)
        return groups.flat_map(_as_it_is(steps)).prefetch(size + 1)


def _in_parallel(op: Op, variant: Variant) -> Variant:
    """tf.data would do this to the dataset's own maps, but not to those of a nested one."""
    kept = {name: op.arguments[name] for name in ("other_arguments", "f", "output_types", "output_shapes")}
    calls = op.arguments.get("num_parallel_calls", tf.data.AUTOTUNE)
    return tf.raw_ops.ParallelMapDatasetV2(
        input_dataset=variant, num_parallel_calls=calls, deterministic="true", preserve_cardinality=True, **kept
    )


def _element(spec: BatchSpec, parts: tuple[Batch, ...]) -> Batch:
    """tf.data spreads a plain tuple over a function's arguments."""
    return parts if type(spec) is tuple else parts[0]


_as_it_is = tf.autograph.experimental.do_not_convert
