"""Finds out whether a dataset's functions give the same rows when workers run them apart."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from tfx_flock.frameworks.tensorflow import dataset_ops, datasets, graphs
from tfx_flock.frameworks.tensorflow.data_parallel import rows
from tfx_flock.frameworks.tensorflow.data_parallel.rows import Batch, BatchSpec
from tfx_flock.frameworks.tensorflow.dataset_ops import Op, Variant

BATCHES = ("batch", "padded_batch")
FUNCTIONS = ("map", "sleep", "parse_example")
KEEP_EVERY_ROW = ("shuffle", "repeat", "prefetch", "options")

_KEEPS_NO_STATE = re.compile(
    r"ReadVariableOp|ResourceGather.*|LookupTable(Find|Size).*|ReadFile|Assert|Print.*|StatefulPartitionedCall"
    r"|If|While|Case|Random.*|TruncatedNormal|Multinomial|SampleDistortedBoundingBox.*"
)
"""TensorFlow calls these ops stateful, but one row leaves nothing in them for the next."""
_MOVES_A_SEED = re.compile(r"AssignVariableOp|Rng.*")


def can_run_apart(op: Op, is_unordered: bool) -> bool:
    """Whether its result is as good when other workers run it on the other rows."""
    if "f" not in op.arguments:
        return True
    if any(each.dtype == tf.variant for each in op.arguments["other_arguments"]):
        return False
    graph = op.arguments["f"].graph
    nodes = list(graphs.nodes_of(graph))
    if any("PyFunc" in node.op or datasets.is_seeded_node(node) for node in nodes):
        return False
    kinds = {node.op for node in nodes if not node.op.startswith("__")}  # Those are calls of functions.
    stateful = [kind for kind in kinds if graph.op_def_for_type(kind).is_stateful]
    may_draw = is_unordered and all(map(_is_seed, graph.variables))
    return all(_KEEPS_NO_STATE.fullmatch(kind) or (may_draw and _MOVES_A_SEED.fullmatch(kind)) for kind in stateful)


def can_mix_batches(dataset: tf.data.Dataset, ops: Sequence[Op]) -> bool:
    """Whether parts of several batches make a batch: no row depends on its place or on its neighbours.

    It makes one batch twice, which shows what is random, and then one that begins a row later.
    """
    spec = dataset.element_spec
    if any(isinstance(leaf, tf.TensorSpec) and not leaf.shape[1:].is_fully_defined() for leaf in tf.nest.flatten(spec)):
        return False  # Each batch has a width of its own.
    place = next(number for number, op in enumerate(ops) if op.kind in BATCHES)
    size, batch = int(ops[place].arguments["batch_size"]), ops[place]
    work = [op for op in reversed(ops[: place + 1]) if op is batch or op.kind in FUNCTIONS]
    if (row_spec := specs_of(dataset).get(id(batch.input))) is None:
        return False
    try:
        sample = tf.data.experimental.from_variant(_unshuffled(batch.input), row_spec).take(size + 1).cache()
        first, again, later = (_first_batch(sample.skip(start), work, spec) for start in (0, 0, 1))
    except (tf.errors.OpError, IndexError):  # The fit itself will meet damaged data, and say so.
        logging.getLogger(__name__).info("The dataset's functions cannot be checked.", exc_info=True)
        return False
    if any(rows.count(each) != size or not rows.are_even(each) for each in (first, later)):
        return False
    any_size = rows.resized(spec, None)
    first, again = (rows.cut(each, any_size, tf.constant(1), tf.constant(size)) for each in (first, again))
    later = rows.cut(later, any_size, tf.constant(0), tf.constant(size - 1))
    leaves = zip(*map(tf.nest.flatten, (first, again, later)), strict=True)
    return all(_are_equal(one, shifted) or not _are_equal(one, other) for one, other, shifted in leaves)


def specs_of(dataset: tf.data.Dataset) -> dict[int, object]:
    """The spec of each stage's elements, by the id of its variant."""
    return {id(tf.data.experimental.to_variant(part)): part.element_spec for part in datasets.parts_of(dataset)}


def _is_seed(variable: tf.Variable) -> bool:
    """Keras 3's and TensorFlow's generators keep two or three whole numbers."""
    return variable.dtype.is_integer and variable.shape in ([2], [3])


def _unshuffled(variant: Variant) -> Variant:
    """The same rows, with no buffer to fill before the first."""
    op = dataset_ops.maker(variant)
    if op is None or op.input is None:
        return dataset_ops.independent(variant)
    source = _unshuffled(op.input)
    return source if op.kind in (*KEEP_EVERY_ROW, "cache", "snapshot") else op.again(input_dataset=source)


def _first_batch(sample: tf.data.Dataset, work: Iterable[Op], spec: BatchSpec) -> Batch:
    variant = tf.data.experimental.to_variant(sample)
    for op in work:
        variant = op.again(input_dataset=variant)
    return list(tf.data.experimental.from_variant(variant, spec))[0]  # noqa: RUF015 - A cache must be read whole.


def _are_equal(first: tf.Tensor | None, second: tf.Tensor | None) -> bool:
    if first is None:
        return True
    pairs = zip(_contents(first), _contents(second), strict=True)
    return all(one.shape == other.shape and _are_close(one, other) for one, other in pairs)


def _contents(leaf: tf.Tensor) -> list[tf.Tensor]:
    is_sparse = isinstance(leaf, tf.SparseTensor)  # Its width is that of its longest row.
    return [leaf.indices, leaf.values] if is_sparse else list(tf.nest.flatten(leaf, expand_composites=True))


def _are_close(first: tf.Tensor, second: tf.Tensor) -> bool:
    if first.dtype.is_floating:
        return bool(np.allclose(tf.cast(first, tf.float64), tf.cast(second, tf.float64), 1e-5, 1e-6, equal_nan=True))
    return bool(tf.reduce_all(first == second))
