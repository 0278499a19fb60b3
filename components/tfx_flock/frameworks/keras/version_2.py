"""The name that a call's checkpoint has in version 2. That has no fingerprint, so its name must hold all of this."""

from __future__ import annotations

import gc
import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import cast

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tfx_flock.compat.names import Datasets
from tfx_flock.frameworks.keras import variables
from tfx_flock.frameworks.tensorflow import datasets, graphs
from tfx_flock.recovery.call_site import CallSite
from tfx_flock.recovery.checkpointer import Checkpointer
from tfx_flock.recovery.fingerprint import digest

_SAMPLED_BYTES, _MAX_SUMMED_BYTES, _MAX_SUMMED_STRINGS = 4096, 2**30, 100_000
_ADAPTABLE = tuple(
    getattr(library.layers, name)
    for library in (keras, tf_keras)
    for name in ("TextVectorization", "StringLookup", "IntegerLookup", "Normalization", "Discretization")
)


def names(site: CallSite, model: keras.Model, arguments: Mapping[str, object], checkpointer: Checkpointer) -> list[str]:
    """One for the case that no layer was taught by `adapt`, and one for the case that all were that could be."""
    weights, optimizer = variables.weights(model), getattr(model, "optimizer", None)
    call: list[object] = [
        site.lines,
        _outline(site.loop_values),
        [type(part).__name__ for part in (*variables.layers(model), optimizer)],
        [weight.signature for weight in weights],
    ]
    if site.is_in_loop:
        samples = (weight.read()[:_SAMPLED_BYTES] for weight in weights if not weight.is_per_replica)
        call += [list(map(zlib.crc32, samples)), variables.steps_taken(optimizer)]
    given = {name: each for name, each in arguments.items() if name not in ("self", "callbacks", "verbose")}
    if given:
        given["held out"] = datasets.held_out(given.get("x"), cast(float, given.get("validation_split")))
    number = checkpointer.count(digest(call))
    layers = (each for each in gc.get_objects() if issubclass(type(each), _ADAPTABLE))
    learnt = sorted({_learnt(layer) for layer in layers if layer.built})
    outlines = ([checkpointer.code.digest, adapted, *call] for adapted in ([], learnt))
    return list(dict.fromkeys(digest([outline, _outline(given), number]) for outline in outlines))


def _outline(data: object) -> object:
    if isinstance(data, dict):
        return {str(name): _outline(part) for name, part in itertools.islice(data.items(), _MAX_SUMMED_STRINGS)}
    if isinstance(data, list | tuple):
        return [_outline(part) for part in data[:_MAX_SUMMED_STRINGS]]
    if isinstance(data, tf.data.Dataset):
        return [[type(part).__name__, _outline(datasets.constants_of(part))] for part in _parts(data)]
    if isinstance(data, bool | int | float | str | None):
        return data
    if tf.is_tensor(data) and not graphs.has_values(data):
        return None
    return _sum(np.asarray(data)) if datasets.is_array(data) else type(data).__name__


def _parts(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    return [dataset, *(part for source in Datasets.inputs.of(dataset)() for part in _parts(source))]


def _sum(array: np.typing.NDArray[np.generic]) -> list[object]:
    total = None
    if array.dtype.kind in "biuf" and array.itemsize <= 8 and array.nbytes <= _MAX_SUMMED_BYTES:
        total = int(np.sum(array.view(f"u{array.itemsize}"), dtype=np.uint64))
    elif array.dtype.kind in "OSU" and array.size <= _MAX_SUMMED_STRINGS:
        total = sum(zlib.crc32(graphs.lasting_text(each)) for each in array.flat)
    return [array.shape, total]


def _learnt(layer: keras.Layer) -> int:
    learnt: Iterator[str]
    if hasattr(layer, "get_vocabulary"):
        learnt = map(str, layer.get_vocabulary())
    else:
        arrays = (getattr(layer, name, None) for name in ("mean", "variance", "bin_boundaries"))
        learnt = (f"{round(float(n), 5) + 0.0:.3g}" for each in arrays if each is not None for n in np.ravel(each))
    return zlib.crc32("\0".join(learnt).encode(errors="replace"))
