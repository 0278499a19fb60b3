"""A model's weights as Keras's `.weights.h5`, without the optimizer, and with what Keras would leave out."""

from __future__ import annotations

import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path

import h5py
import keras
import numpy as np
import tf_keras

from tfx_flock import jsonable
from tfx_flock.errors import DataError
from tfx_flock.frameworks.keras import variables
from tfx_flock.frameworks.keras.variable import Variable

_OURS = "tfx_flock"


def outline(model: keras.Model) -> list[str]:
    return sorted(weight.signature.partition(" ")[2] for weight in _own_weights(model))


def save(model: keras.Model, file: Path) -> None:
    with _without_training_state(model):
        model.save_weights(str(file))
    with h5py.File(file, "a") as stored:
        ours, others = stored.create_group(_OURS), _others(model)
        about: dict[str, object] = {"outline": outline(model), "others": list(others), "build": None}
        about["vocabularies"] = list(map(_vocabulary, _lookups(model)))
        with contextlib.suppress(TypeError, ValueError):
            about["build"] = json.loads(json.dumps(model.get_build_config()))
        ours["about"] = json.dumps(about)
        for number, variable in enumerate(others.values()):
            ours[str(number)] = np.frombuffer(variable.read(), np.uint8)


def load(model: keras.Model, file: Path) -> None:
    """Keras itself would load a part of the file into a smaller model, and say nothing."""
    with h5py.File(file) as stored:
        about = json.loads(stored[_OURS]["about"][()])
        others = {path: stored[_OURS][str(number)][()].tobytes() for number, path in enumerate(about["others"])}
    if outline(model) != about["outline"] and not model.built and about["build"]:
        with contextlib.suppress(Exception):  # The error below says what to do.
            model.build_from_config(about["build"])
    if outline(model) != about["outline"] or set(own := _others(model)) != set(others):
        raise DataError(
            f"`build` made a model with the weights {outline(model)!s:.300}, and the trial's had "
            f"{about['outline']!s:.300}. It must make the trial's model, and call a subclassed one on a batch."
        )
    model.built = True  # Keras 3 leaves that to the first call, although it has made all the weights.
    with _without_training_state(model):
        model.load_weights(str(file))
    for path, data in others.items():
        own[path].write(io.BytesIO(data))
    for layer, words in zip(_lookups(model), about.get("vocabularies", ()), strict=False):
        try:
            if _vocabulary(layer) != words:
                layer.set_vocabulary(words)
        except (RuntimeError, ValueError) as error:
            raise DataError(f"`build` must give {layer.name} the trial's vocabulary: {error}") from None


def _lookups(model: keras.Model) -> list[keras.Layer]:
    kinds = tuple(
        getattr(each.layers, name) for each in (keras, tf_keras) for name in ("StringLookup", "IntegerLookup")
    )
    return [layer for layer in variables.layers(model) if isinstance(layer, kinds)]


def _vocabulary(layer: keras.Layer) -> list[object]:
    return jsonable.plain(list(layer.get_vocabulary()))


def _own_weights(model: keras.Model) -> list[Variable]:
    in_metrics = {id(each.copies[0]) for each in _found(model).values() if each.is_in_metric}
    unique = {id(weight.copies[0]): weight for weight in variables.weights(model)}
    return [weight for key, weight in unique.items() if key not in in_metrics]


def _others(model: keras.Model) -> dict[str, Variable]:
    """Such as a `tf.Module`'s. Counters and seeds are whole numbers, and no part of what a model has learnt."""
    known = {id(weight.copies[0]) for weight in variables.weights(model)}
    return {
        path: each
        for path, each in _found(model).items()
        if id(each.copies[0]) not in known and each.holder is None and each.dtype.is_floating
    }


def _found(model: keras.Model) -> dict[str, Variable]:
    with _without_training_state(model):
        return variables.VariableIndex().add({"model": model}).variables


@contextlib.contextmanager
def _without_training_state(model: keras.Model) -> Iterator[None]:
    """So that the weights suit a model that is compiled in another way, or not at all."""
    own = vars(model)
    hidden = {name: own[name] for name in ("optimizer", "compiled_metrics", "compiled_loss") if name in own}
    own.update(dict.fromkeys(hidden))
    try:
        yield
    finally:
        own.update(hidden)
