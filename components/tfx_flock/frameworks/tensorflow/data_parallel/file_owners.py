"""Shares a dataset's files out among the workers, where each then has about as many rows."""

from __future__ import annotations

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from tfx_flock.frameworks.tensorflow import graphs
from tfx_flock.frameworks.tensorflow.data_parallel import row_functions
from tfx_flock.frameworks.tensorflow.data_parallel.row_functions import BATCHES, FUNCTIONS, KEEP_EVERY_ROW
from tfx_flock.frameworks.tensorflow.dataset_ops import Op
from tfx_flock.frameworks.tensorflow.workers import StrategyWorkers

MAX_IMBALANCE = 1.02
"""Between the bytes of two workers' files. On endless data, the worker with fewer rows uses them more often."""
MAX_RECORD_IMBALANCE = 1.05
"""Between the mean lengths of two workers' records, without which equal bytes are not equal rows."""

_SAMPLED_FILES, _SAMPLED_RECORDS = 16, 1024
_READERS = ("interleave", "flat_map")
_READS_A_FILE = re.compile(r"(TFRecord|TextLine|FixedLengthRecord)Dataset.*")
_PASSES_ON = re.compile(
    r"(TensorSlice|FlatMap|Options|Prefetch|Skip|Sleep)Dataset|Const|Identity|NoOp|Placeholder|Reshape"
)
"""All else that a function may hold, if it is to give every record of the file that it is given."""


def whole_files(ops: Sequence[Op], workers: StrategyWorkers) -> list[bytes]:
    """Those of a dataset that reads each file whole, and then shuffles the rows with no seed."""
    reader = next((number for number, op in enumerate(ops) if op.kind in _READERS), None)
    batches = [number for number, op in enumerate(ops) if op.kind in BATCHES]
    if reader is None or len(batches) != 1 or ops[-1].kind != "tensor_slice" or not _only_reads(ops[reader]):
        return []
    batch, on_rows, (names, *others) = ops[batches[0]], ops[batches[0] + 1 : reader], ops[-1].arguments["components"]
    is_endless = any(op.kind == "repeat" and op.arguments["count"] < 0 for op in ops[batches[0] :])
    conditions = (
        not others and names.dtype == tf.string and names.shape.rank == 1 and len(names) >= workers.size,
        all(op.kind in KEEP_EVERY_ROW for op in ops[reader + 1 : -1]),
        all(op.kind in (*KEEP_EVERY_ROW, *FUNCTIONS, *BATCHES) or _is_in_memory(op) for op in ops[:reader]),
        all(row_functions.can_run_apart(op, is_unordered=True) for op in ops[:reader]),
        any(op.has_no_seed and op.is_reshuffled for op in on_rows),
        is_endless or not batch.arguments["drop_remainder"],  # Or each worker would drop rows of its own.
        batch.arguments["batch_size"] >= workers.size * workers.devices,
    )
    return sorted(names.numpy()) if all(conditions) and len(set(names.numpy())) == len(names) else []


def own_files(files: Sequence[bytes], ops: Sequence[Op], workers: StrategyWorkers) -> set[bytes]:
    """Empty on every worker if they cannot be shared out evenly. Every worker must call it at the same point."""
    owners = workers.broadcast(list[int], lambda: _owners(files, workers.size))
    if not owners:
        return set()
    own = [name for name, owner in zip(files, owners, strict=True) if owner == workers.rank]
    lengths = workers.all_gather(float, _mean_record_length(own, next(op for op in ops if op.kind in _READERS)))
    return set(own) if 0 < max(lengths) <= MAX_RECORD_IMBALANCE * min(lengths) else set()


def _only_reads(op: Op) -> bool:
    kinds = {node.op for node in graphs.nodes_of(op.arguments["f"].graph)}
    readers = set(filter(_READS_A_FILE.fullmatch, kinds))
    return bool(readers) and all(map(_PASSES_ON.fullmatch, kinds - readers))


def _is_in_memory(op: Op) -> bool:
    return op.kind == "cache" and op.arguments["filename"] == ""


def _owners(files: Sequence[bytes], size: int) -> list[int]:
    """A worker for each file. Empty if their bytes cannot be shared out evenly."""
    try:
        with ThreadPoolExecutor(16) as threads:
            lengths = [status.length for status in threads.map(tf.io.gfile.stat, files)]
    except tf.errors.OpError:  # The fit itself will say which is missing.
        return []
    owners, loads = [0] * len(files), [0] * size
    for number in sorted(range(len(files)), key=lambda number: -lengths[number]):
        owners[number] = loads.index(min(loads))
        loads[owners[number]] += lengths[number]
    return owners if 0 < max(loads) <= MAX_IMBALANCE * min(loads) else []


def _mean_record_length(files: Sequence[bytes], reader: Op) -> float:
    """Of the first records of a few files. 0 if one of them has none."""
    chosen = files[:: -(-len(files) // _SAMPLED_FILES)]
    means = []
    for name in chosen:
        variant = reader.again(input_dataset=tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(name)))
        records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
        try:
            sample = next(iter(records.batch(_SAMPLED_RECORDS // len(chosen))))
        except (StopIteration, tf.errors.OpError):
            return 0.0
        means.append(1 + float(tf.reduce_mean(tf.cast(tf.strings.length(sample), tf.float64))))
    return sum(means) / len(means)
