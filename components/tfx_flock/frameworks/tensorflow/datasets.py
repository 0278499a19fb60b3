"""What can be told of a `fit`'s data without reading it."""

from __future__ import annotations

import itertools
import os
import re
import tempfile
import zlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfx_flock.compat.names import Datasets

_MAX_SUMMED_BYTES = 2**30
_MAX_SUMMED_STRINGS = 100_000
_READS_INPUT_ONCE = re.compile(
    r"_?(Parallel|Padded)?(Batch|Unbatch|Map|FlatMap|Interleave|Prefetch|Options|Filter|Take|Skip|Shuffle|Zip)Dataset"
)
_STAGED = re.compile(rb"^/.*/tfx-flock-staged-[0-9a-f]+/")
_SHARE_SEEDS = ("ShuffleDatasetV3", "ShuffleAndRepeatDatasetV2", "RandomDatasetV2")
_REMEMBERS = re.compile(r".*PyFunc.*|Assign.*VariableOp|Rng.*|.*GeneratorDataset")


def parts_of(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """The dataset, and all that it is made from."""
    yield dataset
    for source in Datasets.inputs.of(dataset)():
        yield from parts_of(source)


def outline(data: object) -> object:
    """Differs for other rows, as far as can be seen, and not for the same rows in another order."""
    if isinstance(data, dict):
        return {str(name): outline(part) for name, part in itertools.islice(data.items(), _MAX_SUMMED_STRINGS)}
    if isinstance(data, list | tuple):
        return [outline(part) for part in data[:_MAX_SUMMED_STRINGS]]
    if isinstance(data, tf.data.Dataset):
        return [[type(part).__name__, outline(_constants(part))] for part in parts_of(data)]
    if isinstance(data, bool | int | float | str | None):
        return data
    if tf.is_tensor(data) and not _has_values(data):
        return None
    return _sum(np.asarray(data)) if _is_array(data) else type(data).__name__


def held_out(data: object, validation_split: float | None) -> list[object]:
    """About the rows that Keras keeps for validation, so that another order of an array shows."""
    if not validation_split:
        return []
    arrays = [leaf for leaf in tf.nest.flatten(data) if _is_array(leaf)]
    return [array[int(array.shape[0] * (1 - validation_split)) :] for array in arrays if len(array.shape)]


def obstacle(data: object) -> str | None:
    """Why another process would not even get the same rows."""
    for part in parts_of(data) if isinstance(data, tf.data.Dataset) else ():
        shuffles = (each for each in parts_of(part) if not Datasets.reshuffles.of(each, True))
        if isinstance(part, Datasets.take.get() | Datasets.skip.get()) and not all(map(_is_seeded, shuffles)):
            return "its rows are split off after a shuffle with no seed"
    return None


def is_racy(data: object) -> bool:
    return isinstance(data, tf.data.Dataset) and data.options().deterministic is False


def remembers(data: object, shuffle: object) -> bool:
    """Whether a later pass may depend on how far an earlier one was read."""
    if isinstance(data, tf.data.Dataset):
        return any(map(_part_remembers, parts_of(data)))
    return shuffle == "batch" or runs_python(data)


def runs_python(data: object) -> bool:
    """Whether reading it may run the user's code, on any thread."""
    if isinstance(data, tf.data.Dataset):
        return any("PyFunc" in node.op for part in parts_of(data) for node in _nodes(part))
    return not all(_is_array(leaf) or isinstance(leaf, int | float | str | None) for leaf in tf.nest.flatten(data))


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
    if not any(map(_is_seeded, parts_of(dataset))):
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


def skip_batch(iterator: tf.data.Iterator) -> bool:
    """False if none was left. Of a batch that the chief would send round, nothing is sent."""
    return next(getattr(iterator, "source", iterator), None) is not None


def _part_remembers(part: tf.data.Dataset) -> bool:
    """A seeded shuffle moves on with each iterator, so one that is read again and again does."""
    if not _READS_INPUT_ONCE.fullmatch(type(part).__name__) and any(map(_is_seeded, list(parts_of(part))[1:])):
        return True
    return any(
        _REMEMBERS.fullmatch(node.op)
        or "Shuffle" in node.op
        or ("seed2" in node.attr and node.attr["seed2"].i)
        or ("seed" in node.attr and node.attr["seed"].i)
        for node in _nodes(part)
    )


def _nodes(part: tf.data.Dataset) -> Iterator[tf.compat.v1.NodeDef]:
    for function in Datasets.functions.of(part)():
        graph = function.function.graph.as_graph_def()
        yield from graph.node
        yield from (node for inner in graph.library.function for node in inner.node_def)


def _is_seeded(part: tf.data.Dataset) -> bool:
    return any(int(seed.of(part, 0)) for seed in (Datasets.seed, Datasets.seed2))


def _constants(part: tf.data.Dataset) -> list[tf.Tensor]:
    own = (value for name, value in sorted(vars(part).items()) if "seed" not in name)
    return [leaf for value in own for leaf in (value if isinstance(value, list) else [value]) if tf.is_tensor(leaf)]


def _has_values(tensor: tf.Tensor) -> bool:
    is_eager = isinstance(tensor, tf.Tensor) and not tf.is_symbolic_tensor(tensor)
    return is_eager and tensor.dtype not in (tf.variant, tf.resource)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def _sum(array: np.ndarray) -> list[object]:
    total = None
    if array.dtype.kind in "biuf" and array.itemsize <= 8 and array.nbytes <= _MAX_SUMMED_BYTES:
        total = int(np.sum(array.view(f"u{array.itemsize}"), dtype=np.uint64))
    elif array.dtype.kind in "OSU" and array.size <= _MAX_SUMMED_STRINGS:
        total = sum(zlib.crc32(_lasting(each)) for each in array.flat)
    return [array.shape, total]


def _lasting(value: object) -> bytes:
    """A temporary folder has another name in each process, and that of staged inputs in each job."""
    text = value if isinstance(value, bytes) else str(value).encode(errors="replace")
    text = _STAGED.sub(b"", text)
    return os.path.basename(text) if text.startswith(tempfile.gettempdirb()) else text
