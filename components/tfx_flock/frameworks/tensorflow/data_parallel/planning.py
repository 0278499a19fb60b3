"""Chooses how workers divide a dataset, from the ops that it is made of."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from tfx_flock.frameworks.tensorflow import contents, dataset_ops, datasets, graphs
from tfx_flock.frameworks.tensorflow.data_parallel.divisions import Division, OwnBatches, OwnFiles, OwnRows
from tfx_flock.frameworks.tensorflow.dataset_ops import Op, Variant
from tfx_flock.frameworks.tensorflow.workers import StrategyWorkers
from tfx_flock.recovery import fingerprint

Plan = tuple[Division, tf.data.Dataset]
"""A division, and the dataset that it takes its shares from."""

MAX_IMBALANCE = 1.02
"""Between the bytes of two workers' files. On endless data, the worker with fewer rows uses them more often."""

_BATCHES = ("batch", "padded_batch")
_FUNCTIONS = ("map", "sleep", "parse_example")
_BY_POSITION = ("repeat", "take", "skip", "prefetch", "options", "assert_cardinality")
"""What these do to an element does not depend on what it holds."""
_KEEP_EVERY_ROW = ("shuffle", "repeat", "prefetch", "options")
_READS_A_FILE = re.compile(r"(TFRecord|TextLine|FixedLengthRecord|CSV)Dataset.*")
_CHANGES_STATE = re.compile(r"Assign.*VariableOp|Rng.*")


def choose(workers: StrategyWorkers, dataset: tf.data.Dataset) -> Plan | None:
    """None if every worker must make each whole batch. Every worker must call it at the same point."""
    ops = list(dataset_ops.chain(tf.data.experimental.to_variant(dataset)))
    files = _files(ops, workers)
    by_records = _by_records(workers, dataset, ops, is_unordered=True) or _by_records(workers, dataset, ops, False)
    kinds = f"{len(files)} {type(by_records[0]).__name__ if by_records else ''}"
    if set(workers.all_gather(str, kinds)) != {kinds} or not (files or by_records) or not _is_alike(workers, dataset):
        return None
    if files and (owners := workers.broadcast(list[int], lambda: _owners(files, workers.size))):
        own = {name for name, owner in zip(files, owners, strict=True) if owner == workers.rank}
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


# Each worker's own files


def _files(ops: Sequence[Op], workers: StrategyWorkers) -> list[bytes]:
    """Those of a dataset that reads each file whole, and then shuffles the rows with no seed."""
    reader = next((number for number, op in enumerate(ops) if op.kind in ("interleave", "flat_map")), None)
    batches = [number for number, op in enumerate(ops) if op.kind in _BATCHES]
    if reader is None or len(batches) != 1 or ops[-1].kind != "tensor_slice" or not _holds(ops[reader], _READS_A_FILE):
        return []
    batch, on_rows, (names, *others) = ops[batches[0]], ops[batches[0] + 1 : reader], ops[-1].arguments["components"]
    is_endless = any(op.kind == "repeat" and op.arguments["count"] < 0 for op in ops[batches[0] :])
    conditions = (
        not others and names.dtype == tf.string and names.shape.rank == 1 and len(names) >= workers.size,
        all(op.kind in _KEEP_EVERY_ROW for op in ops[reader + 1 : -1]),
        all(op.kind in (*_KEEP_EVERY_ROW, *_FUNCTIONS, *_BATCHES) or _is_in_memory(op) for op in ops[:reader]),
        not any(_holds(op, re.compile(".*PyFunc.*")) for op in ops),
        any(op.has_no_seed and op.is_reshuffled for op in on_rows),
        is_endless or not batch.arguments["drop_remainder"],  # Or each worker would drop rows of its own.
        batch.arguments["batch_size"] >= workers.size * workers.devices,
    )
    return sorted(names.numpy()) if all(conditions) and len(set(names.numpy())) == len(names) else []


def _is_in_memory(op: Op) -> bool:
    return op.kind == "cache" and op.arguments["filename"] == ""


def _owners(files: Sequence[bytes], size: int) -> list[int]:
    """A worker for each file. Empty if they cannot be shared out evenly."""
    try:
        with ThreadPoolExecutor(16) as threads:
            lengths = [status.length for status in threads.map(tf.io.gfile.stat, files)]
    except tf.errors.OpError:  # Its function makes the names of files from them.
        return []
    owners, loads = [0] * len(files), [0] * size
    for number in sorted(range(len(files)), key=lambda number: -lengths[number]):
        owners[number] = loads.index(min(loads))
        loads[owners[number]] += lengths[number]
    return owners if 0 < max(loads) <= MAX_IMBALANCE * min(loads) else []


def _by_files(workers: StrategyWorkers, dataset: tf.data.Dataset, ops: Sequence[Op], own: set[bytes]) -> Plan:
    (names,) = ops[-1].arguments["components"]
    variant = ops[-1].again(components=[tf.constant([name for name in names.numpy() if name in own])])
    for op in reversed(ops[:-1]):
        variant = op.again(input_dataset=variant)
    size = next(int(op.arguments["batch_size"]) for op in ops if op.kind in _BATCHES)
    return OwnFiles(workers, dataset.element_spec, size), tf.data.experimental.from_variant(
        variant, dataset.element_spec
    )


# Each worker's own records


def _by_records(
    workers: StrategyWorkers, dataset: tf.data.Dataset, ops: Sequence[Op], is_unordered: bool
) -> Plan | None:
    """Moves the dataset's functions after the ops that only arrange its elements, so that they can be divided."""

    def can_move(op: Op) -> bool:
        is_function = op.kind in _FUNCTIONS and _can_run_apart(op, is_unordered)
        return is_function or op.kind in _BY_POSITION or (op.kind == "shuffle" and op.has_no_seed)

    on_batches = list(itertools.takewhile(can_move, ops))
    if not (rest := ops[len(on_batches) :]) or (batch := rest[0]).kind not in _BATCHES:
        return None
    specs = {id(tf.data.experimental.to_variant(part)): part.element_spec for part in datasets.parts_of(dataset)}
    moved = [*on_batches, batch, *itertools.takewhile(can_move, rest[1:])]
    while batch is not moved[-1] and not _is_stackable(specs.get(id(moved[-1].input))):
        moved.pop()
    on_rows, spec = moved[len(on_batches) + 1 :], specs.get(id(moved[-1].input))
    work = [op for op in reversed(moved) if op is batch or op.kind in _FUNCTIONS]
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


def _can_run_apart(op: Op, is_unordered: bool) -> bool:
    """Whether its result is as good when other workers run it on the other rows."""
    if "f" not in op.arguments:
        return True
    if any(each.dtype == tf.variant for each in op.arguments["other_arguments"]):
        return False
    nodes = list(graphs.nodes_of(op.arguments["f"].graph))
    if any("PyFunc" in node.op or datasets.is_seeded_node(node) for node in nodes):
        return False
    return is_unordered or not _holds(op, _CHANGES_STATE)


def _is_stackable(spec: object) -> bool:
    return all(isinstance(leaf, tf.TensorSpec) and leaf.shape.is_fully_defined() for leaf in tf.nest.flatten(spec))


def _records(moved: Sequence[Op], batch: Op, spec: object) -> tf.data.Dataset:
    """The same batches in the same order, before any of those functions."""
    records = tf.data.experimental.from_variant(moved[-1].input, tuple(tf.nest.flatten(spec)))
    for op in reversed(moved):
        if op is batch:
            records = records.batch(op.arguments["batch_size"], op.arguments["drop_remainder"])
        elif op.kind not in _FUNCTIONS:
            specs = records.element_spec
            variant: Variant = op.again(
                input_dataset=tf.data.experimental.to_variant(records),
                output_types=[each.dtype for each in specs],
                output_shapes=[each.shape for each in specs],
            )
            records = tf.data.experimental.from_variant(variant, specs)
    return records


def _holds(op: Op, kind: re.Pattern[str]) -> bool:
    return "f" in op.arguments and any(kind.fullmatch(node.op) for node in graphs.nodes_of(op.arguments["f"].graph))
