"""Chooses how workers divide a dataset, from the ops that it is made of."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import tensorflow as tf

from tfx_flock.frameworks.tensorflow import contents, dataset_ops, datasets, graphs
from tfx_flock.frameworks.tensorflow.data_parallel import file_owners, row_functions
from tfx_flock.frameworks.tensorflow.data_parallel.divisions import Division, OwnBatches, OwnFiles, OwnRows
from tfx_flock.frameworks.tensorflow.data_parallel.row_functions import BATCHES, FUNCTIONS
from tfx_flock.frameworks.tensorflow.dataset_ops import Op, Variant
from tfx_flock.frameworks.tensorflow.workers import StrategyWorkers
from tfx_flock.recovery import fingerprint

Plan = tuple[Division, tf.data.Dataset]
"""A division, and the dataset that it takes its shares from."""

_BY_POSITION = ("repeat", "take", "skip", "prefetch", "options", "assert_cardinality")
"""What these do to an element does not depend on what it holds."""


def choose(workers: StrategyWorkers, dataset: tf.data.Dataset) -> Plan | None:
    """None if every worker must make each whole batch. Every worker must call it at the same point."""
    ops = list(dataset_ops.chain(tf.data.experimental.to_variant(dataset)))
    files, by_records = file_owners.whole_files(ops, workers), _by_records(workers, dataset, ops, is_unordered=True)
    if (files or by_records) and not row_functions.can_mix_batches(dataset, ops):
        files, by_records = [], None
    by_records = by_records or _by_records(workers, dataset, ops, is_unordered=False)
    kinds = f"{len(files)} {type(by_records[0]).__name__ if by_records else ''}"
    if set(workers.all_gather(str, kinds)) != {kinds} or not (files or by_records) or not _is_alike(workers, dataset):
        return None
    if files and (own := file_owners.own_files(files, ops, workers)):
        return _by_files(workers, dataset, ops, own)
    return by_records


def _is_alike(workers: StrategyWorkers, dataset: tf.data.Dataset) -> bool:
    """Whether all workers' functions hold the same tables and numbers, which no later check would see."""
    content = contents.ContentDigest(dataset)
    values = [
        fingerprint.sketch(graphs.to_array(each)) for each in datasets.variables_of(dataset) if each.dtype.is_floating
    ]
    own = fingerprint.Fingerprint({"data": content.text}, {"data": content.sketches + values})
    chiefs, *others = workers.all_gather(fingerprint.Fingerprint, own)
    return not any(map(chiefs.difference, others))


def _by_files(workers: StrategyWorkers, dataset: tf.data.Dataset, ops: Sequence[Op], own: set[bytes]) -> Plan:
    (names,) = ops[-1].arguments["components"]
    variant = ops[-1].again(components=[tf.constant([name for name in names.numpy() if name in own])])
    for op in reversed(ops[:-1]):
        variant = op.again(input_dataset=variant)
    size = next(int(op.arguments["batch_size"]) for op in ops if op.kind in BATCHES)
    return OwnFiles(workers, dataset.element_spec, size), tf.data.experimental.from_variant(
        variant, dataset.element_spec
    )


def _by_records(
    workers: StrategyWorkers, dataset: tf.data.Dataset, ops: Sequence[Op], is_unordered: bool
) -> Plan | None:
    """Moves the dataset's functions after the ops that only arrange its elements, so that they can be divided."""

    def can_move(op: Op) -> bool:
        is_function = op.kind in FUNCTIONS and row_functions.can_run_apart(op, is_unordered)
        return is_function or op.kind in _BY_POSITION or (op.kind == "shuffle" and op.has_no_seed)

    on_batches = list(itertools.takewhile(can_move, ops))
    if not (rest := ops[len(on_batches) :]) or (batch := rest[0]).kind not in BATCHES:
        return None
    specs = row_functions.specs_of(dataset)
    moved = [*on_batches, batch, *itertools.takewhile(can_move, rest[1:])]
    while batch is not moved[-1] and not _is_stackable(specs.get(id(moved[-1].input))):
        moved.pop()
    on_rows, spec = moved[len(on_batches) + 1 :], specs.get(id(moved[-1].input))
    work = [op for op in reversed(moved) if op is batch or op.kind in FUNCTIONS]
    if len(work) == 1 or not _is_stackable(spec):
        return None
    size = int(batch.arguments["batch_size"])
    if is_unordered and any(op.has_no_seed and op.is_reshuffled for op in on_rows):
        return OwnBatches(workers, dataset.element_spec, work, size), _records(moved, batch, spec)
    # A function of a batch, its padding, and the width of a sparse tensor each depend on all of its rows.
    is_sparse = any(isinstance(leaf, tf.SparseTensorSpec) for leaf in tf.nest.flatten(dataset.element_spec))
    if is_unordered or work[-1] is not batch or batch.kind != "batch" or is_sparse:
        return None
    return OwnRows(workers, dataset.element_spec, work), _records(moved, batch, spec)


def _is_stackable(spec: object) -> bool:
    return all(isinstance(leaf, tf.TensorSpec) and leaf.shape.is_fully_defined() for leaf in tf.nest.flatten(spec))


def _records(moved: Sequence[Op], batch: Op, spec: object) -> tf.data.Dataset:
    """The same batches in the same order, before any of those functions."""
    records = tf.data.experimental.from_variant(moved[-1].input, tuple(tf.nest.flatten(spec)))
    for op in reversed(moved):
        if op is batch:
            records = records.batch(op.arguments["batch_size"], op.arguments["drop_remainder"])
        elif op.kind not in FUNCTIONS:
            specs = records.element_spec
            variant: Variant = op.again(
                input_dataset=tf.data.experimental.to_variant(records),
                output_types=[each.dtype for each in specs],
                output_shapes=[each.shape for each in specs],
            )
            records = tf.data.experimental.from_variant(variant, specs)
    return records
