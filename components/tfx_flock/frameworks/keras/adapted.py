"""What preprocessing layers have learnt from `adapt`. No variable holds a vocabulary, yet the weights depend on it."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tf_keras

from tfx_flock.compat.patching import Patch, together, wrapping
from tfx_flock.compat.table import CHECKPOINTS, Patches

_LAYERS = ("TextVectorization", "StringLookup", "IntegerLookup", "Normalization", "Discretization")
_learnt: weakref.WeakKeyDictionary[keras.Layer, int] = weakref.WeakKeyDictionary()


def digests() -> list[int]:
    """Of every such layer that still exists, since it may be part of a dataset and not of the model."""
    return sorted(set(_learnt.values()))


def install(patches: Patches) -> Patch:
    def adapt(original: Callable[..., object], layer: keras.Layer, *args: object, **kwargs: object) -> object:
        result = original(layer, *args, **kwargs)
        with patches.guarding(CHECKPOINTS):
            _learnt[layer] = _digest(layer)
        return result

    kinds = (getattr(library.layers, name) for library in (keras, tf_keras) for name in _LAYERS)
    return together(*(wrapping(kind, "adapt", adapt) for kind in kinds))


def _digest(layer: keras.Layer) -> int:
    learnt: Iterator[str]
    if hasattr(layer, "get_vocabulary"):
        learnt = map(str, layer.get_vocabulary())
    else:
        # Rounded, as the same rows in another order give slightly different sums.
        arrays = (getattr(layer, name, None) for name in ("mean", "variance", "bin_boundaries"))
        learnt = (f"{round(float(n), 5) + 0.0:.3g}" for each in arrays if each is not None for n in np.ravel(each))
    return zlib.crc32("\0".join(learnt).encode(errors="replace"))
