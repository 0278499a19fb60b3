"""What can be told of a `fit`'s data without reading it."""

from __future__ import annotations

import re
from collections.abc import Iterator

import tensorflow as tf

from tfx_flock.compat.names import Datasets
from tfx_flock.frameworks.tensorflow import dataset_ops, graphs

_READS_INPUT_ONCE = re.compile(
    r"_?(Parallel|Padded)?(Batch|Unbatch|Map|FlatMap|Interleave|Prefetch|Options|Filter|Take|Skip|Shuffle|Zip)Dataset"
)
_SHARE_SEEDS = ("ShuffleDatasetV3", "ShuffleAndRepeatDatasetV2", "RandomDatasetV2")
_REMEMBERS = re.compile(r".*PyFunc.*|Assign.*VariableOp|Rng.*|.*GeneratorDataset")


def parts_of(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """The dataset, and all that it is made from."""
    yield dataset
    # A reader of text files tells of no inputs, and holds the dataset that does its work.
    held = (each for each in vars(dataset).values() if isinstance(each, tf.data.Dataset))
    for source in Datasets.inputs.of(dataset)() or held:
        yield from parts_of(source)


def held_out(data: object, validation_split: float | None) -> list[object]:
    """About the rows that Keras keeps for validation, so that another order of an array shows."""
    if not validation_split:
        return []
    arrays = [leaf for leaf in tf.nest.flatten(data) if is_array(leaf)]
    return [array[int(array.shape[0] * (1 - validation_split)) :] for array in arrays if len(array.shape)]


def obstacle(data: object) -> str | None:
    """Why another process would not even get the same rows."""
    for part in parts_of(data) if isinstance(data, tf.data.Dataset) else ():
        shuffles = (each for each in parts_of(part) if not Datasets.reshuffles.of(each, True))
        if isinstance(part, Datasets.take.get() | Datasets.skip.get()) and not all(map(lasting_seeds, shuffles)):
            return "its rows are split off after a shuffle with no seed"
    return None


def is_racy(data: object) -> bool:
    return isinstance(data, tf.data.Dataset) and data.options().deterministic is False


def remembers(data: object, shuffle: object) -> bool:
    """Whether a later pass may depend on how far an earlier one was read."""
    if isinstance(data, tf.data.Dataset):
        return has_outside_state(data) or any(map(_part_remembers, parts_of(data)))
    return shuffle == "batch" or runs_python(data)


def python_sources(data: object) -> list[object]:
    """The user's objects and functions that reading it runs."""
    if not isinstance(data, tf.data.Dataset):
        return [data] if runs_python(data) else []
    tokens = (node.attr["token"].s for part in parts_of(data) for node in _nodes(part) if "PyFunc" in node.op)
    oldest_first = sorted(tokens, key=lambda token: (len(token), token))  # A graph's functions have no order.
    return [Datasets.python_functions.get().get(token.decode()) for token in oldest_first]


def variables_of(data: object) -> list[tf.Variable]:
    """Those that its functions read."""
    parts = parts_of(data) if isinstance(data, tf.data.Dataset) else ()
    return [variable for part in parts for graph in graphs_of(part) for variable in graph.variables]


def graphs_of(part: tf.data.Dataset) -> list[tf.Graph]:
    return [each.function.graph for each in Datasets.functions.of(part)()]


def runs_python(data: object) -> bool:
    """Whether reading it may run the user's code, on any thread."""
    if isinstance(data, tf.data.Dataset):
        return any("PyFunc" in node.op for part in parts_of(data) for node in _nodes(part))
    return not all(is_array(leaf) or isinstance(leaf, int | float | str | None) for leaf in tf.nest.flatten(data))


def has_outside_state(dataset: tf.data.Dataset) -> bool:
    """Whether reading it runs Python code, changes a variable, or reads a dataset that a function has captured."""
    functions = (each.function for part in parts_of(dataset) for each in Datasets.functions.of(part)())
    if any(tensor.dtype == tf.variant for function in functions for tensor in function.captured_inputs):
        return True
    return any(_REMEMBERS.fullmatch(node.op) for part in parts_of(dataset) for node in _nodes(part))


def is_shuffled(dataset: tf.data.Dataset) -> bool:
    """Shuffling the names of a few files does not count."""
    return any(isinstance(part, Datasets.shuffle.get()) and not _lists_files(part) for part in parts_of(dataset))


def _lists_files(dataset: tf.data.Dataset) -> bool:
    is_text = dataset.element_spec == tf.TensorSpec([], tf.string)
    return is_text and any(isinstance(part, Datasets.slices.get()) for part in Datasets.inputs.of(dataset)())


def independent_copy(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The same rows. Reading them does not move the seeded shuffles of `dataset` on."""
    if not any(map(is_seeded, parts_of(dataset))):
        return dataset
    source, ignoring = tf.data.experimental.to_variant(dataset), tf.data.experimental.ExternalStatePolicy.IGNORE
    stored = tf.raw_ops.DatasetToGraphV2(input_dataset=source, external_state_policy=ignoring.value)
    graph = tf.compat.v1.GraphDef.FromString(stored.numpy())
    fresh = graph.node.add(name="fresh_seeds", op="DummySeedGenerator")
    for node in graph.node:
        if node.op in _SHARE_SEEDS:
            node.input[-1] = fresh.name
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def first_batch(dataset: tf.data.Dataset) -> object:
    """Read by a copy. None if that could change what the dataset itself gives."""
    if has_outside_state(dataset) or not dataset_ops.maker(dataset):
        return None
    copy = dataset_ops.independent(tf.data.experimental.to_variant(dataset))
    return next(iter(tf.data.experimental.from_variant(copy, dataset.element_spec)), None)


def has_seeded_functions(part: tf.data.Dataset) -> bool:
    """Whether the functions that it calls draw numbers that depend on how often they have been called."""
    return any("Shuffle" in node.op or is_seeded_node(node) for node in _nodes(part))


def is_seeded_node(node: tf.compat.v1.NodeDef) -> bool:
    return any(key in node.attr and node.attr[key].i for key in ("seed", "seed2"))


def is_seeded(part: tf.data.Dataset) -> bool:
    return any(seeds_of(part))


def moves_on(data: object) -> bool:
    """Whether it is a dataset whose next pass has a seeded order that depends on how many came before."""
    parts = parts_of(data) if isinstance(data, tf.data.Dataset) else ()
    return any(is_seeded(part) and Datasets.reshuffles.of(part, False) and part.cardinality() != 1 for part in parts)


def seeds_of(part: tf.data.Dataset) -> list[int]:
    return [int(seed.of(part, 0)) for seed in (Datasets.seed, Datasets.seed2)]


def lasting_seeds(part: tf.data.Dataset) -> list[int]:
    """The user's, or ours where they decide an order that never changes."""
    ops = [dataset_ops.maker(each) for each in (parts_of(part) if is_cache(part) else [part])]
    if ours := [op for op in ops if op and op.has_no_seed and (is_cache(part) or not op.is_reshuffled)]:
        return [int(op.arguments[name]) for op in ours if op.kind == "shuffle" for name in ("seed", "seed2")]
    return seeds_of(part) if is_seeded(part) else []


def constants_of(part: tf.data.Dataset) -> list[tf.Tensor]:
    """Such as its rows, its files' names or its batch size."""
    own = (value for name, value in sorted(vars(part).items()) if "seed" not in name)
    return [leaf for value in own for leaf in (value if isinstance(value, list) else [value]) if tf.is_tensor(leaf)]


def is_cache(part: tf.data.Dataset) -> bool:
    return isinstance(part, Datasets.cache.get())


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def _part_remembers(part: tf.data.Dataset) -> bool:
    """A seeded shuffle moves on with each iterator, so one that is read again and again does."""
    if not _READS_INPUT_ONCE.fullmatch(type(part).__name__) and any(map(is_seeded, list(parts_of(part))[1:])):
        return True
    return has_seeded_functions(part)


def _nodes(part: tf.data.Dataset) -> Iterator[tf.compat.v1.NodeDef]:
    return (node for graph in graphs_of(part) for node in graphs.nodes_of(graph))
