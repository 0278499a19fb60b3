"""Proves, before a fit's first step, that all workers hold one model."""

from __future__ import annotations

import io
import weakref
import zlib
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tfx_flock.errors import ConfigError
from tfx_flock.frameworks.keras import answers, reachable, variables
from tfx_flock.frameworks.tensorflow import graphs
from tfx_flock.frameworks.tensorflow.data_parallel import throughput
from tfx_flock.frameworks.tensorflow.data_parallel.rows import Batch
from tfx_flock.frameworks.tensorflow.workers import StrategyWorkers
from tfx_flock.recovery import fingerprint

_USUAL_CAUSE = (
    "The usual cause is `adapt`, a vocabulary or a constant that depends on the order of a set or of files, on the "
    "time, or on a generator of its own with no seed. Sort it or seed it"
)

compared: weakref.WeakSet[keras.Model] = weakref.WeakSet()
"""The models that have been compared since their last fit began."""


def before_fit(original: Callable[..., object], model: keras.Model, *args: object, **kwargs: object) -> object:
    compared.discard(model)
    return original(model, *args, **kwargs)


def mend_weights(model: keras.Model, workers: StrategyWorkers) -> None:
    """Gives every worker the chief's. Call it before the step is traced, since a layer may copy them into the trace."""
    weights = [(layer, each) for layer in variables.layers(model) for each in variables.own_weights(layer)]
    weights = [(layer, each) for layer, each in weights if not each.is_per_replica]
    chiefs, *others = workers.all_gather(
        list[tuple[str, int]], [(each.signature, zlib.crc32(each.read())) for _, each in weights]
    )
    if any([shape for shape, _ in each] != [shape for shape, _ in chiefs] for each in others):
        raise _refusal("the number or the shapes of their weights")
    differing = [pair for number, pair in enumerate(weights) if any(each[number] != chiefs[number] for each in others)]
    for _, weight in differing:
        weight.write(io.BytesIO(workers.all_gather_bytes(b"" if workers.rank else bytes(weight.read()))[0]))
    for layer in {id(layer): layer for layer, _ in differing}.values():
        getattr(layer, "finalize_state", list)()  # Normalization works its constants out from its weights.
        throughput.METER.say(f"The layer {layer.name!r} had other weights on each worker, and now has the chief's.")


def check(model: keras.Model, workers: StrategyWorkers, sample: Batch) -> None:
    """Compares their tables, and their answers to the same rows. Every worker must call it at the same point."""
    layers = variables.layers(model)
    tables = workers.all_gather(list[str], [_tables_of(layer) for layer in layers])
    if name := _first_differing(layers, tables):
        raise _refusal(f"the lookup table of the layer {name!r}")
    asking = answers.Answers(model, sample, None, lambda: reachable.of_parts(variables.parts(model), []))
    chiefs, *others = workers.all_gather(list[fingerprint.Sketch], asking.outputs())
    if all([chiefs, *others]) and not all(fingerprint.are_close(chiefs, each, answers.ERROR) for each in others):
        name = _first_differing(layers, workers.all_gather(list[str], [_constants_of(layer) for layer in layers]))
        raise _refusal(
            "their answers to the same rows" + (f", and the constants of the layer {name!r}" if name else "")
        )
    compared.add(model)


def _tables_of(layer: keras.Layer) -> str:
    kinds = (tf.lookup.StaticHashTable, tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)
    tables = (
        each for _, each in sorted(vars(layer).items()) if isinstance(each, (*kinds, tf.lookup.StaticVocabularyTable))
    )
    return " ".join(graphs.digest_of_table(each.resource_handle) for each in tables if each.resource_handle is not None)


def _constants_of(layer: keras.Layer) -> str:
    own = [each for name, each in sorted(vars(layer).items()) if not name.startswith("_")]
    arrays = [graphs.to_array(each) for each in own if graphs.has_values(each) or isinstance(each, np.ndarray)]
    numbers = [
        each
        for each in tf.nest.flatten([each for each in own if isinstance(each, float | list)])
        if isinstance(each, float)
    ]
    return fingerprint.digest([fingerprint.digest_of_rows([each[None]]) for each in arrays] + list(map(str, numbers)))


def _first_differing(layers: list[keras.Layer], by_worker: list[list[str]]) -> str | None:
    return next(
        (layer.name for layer, *digests in zip(layers, *by_worker, strict=False) if len(set(digests)) > 1), None
    )


def _refusal(what: str) -> ConfigError:
    return ConfigError(f"Several workers cannot give one model here, as they differ in {what}. {_USUAL_CAUSE}.")
