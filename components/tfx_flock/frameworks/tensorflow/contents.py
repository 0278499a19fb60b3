"""A digest of what a fit's data holds. It differs for other rows, and not for the same rows in another order."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfx_flock.frameworks.tensorflow import datasets, graphs
from tfx_flock.recovery import fingerprint

_MAX_NUMBERS, _MAX_TEXTS = 2**29, 2**21
"""Of a larger array, rows from all over are taken, and then their order counts."""
_SAMPLED_FILES, _SAMPLED_BYTES = 16, 2**16


class ContentDigest:
    """The digest of an argument of `fit`. The arrays of floats in a dataset's functions are in `sketches`.

    With `may_be_rounded` so are all others, as the same sums come out otherwise with another number of threads.
    """

    def __init__(self, data: object, may_be_rounded: bool = False) -> None:
        self._may_be_rounded = may_be_rounded
        self.sketches: list[fingerprint.Sketch] = []
        if isinstance(data, tf.data.Dataset):
            self.text = fingerprint.digest([self._of_part(part) for part in datasets.parts_of(data)])
            return
        leaves = tf.nest.flatten(data, expand_composites=True)
        others = [_plain(leaf) for leaf in leaves if not datasets.is_array(leaf)]
        self.text = fingerprint.digest([others, self._of_arrays(list(filter(datasets.is_array, leaves)))])

    def _of_arrays(self, arrays: Sequence[object]) -> str:
        exact = []
        for array in map(graphs.to_array, arrays):
            if self._may_be_rounded and array.dtype.kind == "f" and array.size > 1:
                self.sketches.append(fingerprint.sketch_of_rows(array))
            else:
                exact.append(array)
        return of_arrays(exact)

    def _of_part(self, part: tf.data.Dataset) -> list[object]:
        functions = [graphs.GraphDigest(graph) for graph in datasets.graphs_of(part)]
        self.sketches += [each for function in functions for each in function.sketches]
        # A cache's file is no input.
        constants = [] if datasets.is_cache(part) else list(filter(graphs.has_values, datasets.constants_of(part)))
        files = [_of_files(each.numpy(), self._may_be_rounded) for each in constants if each.dtype == tf.string]
        texts = [function.text for function in functions]
        return [type(part).__name__, datasets.lasting_seeds(part), self._of_arrays(constants), files, texts]


def digest_of_batch(batch: object) -> str:
    """Here the order counts."""
    parts = tf.nest.flatten(batch, expand_composites=True)
    tensors = [tf.io.serialize_tensor(each).numpy() for each in parts if tf.is_tensor(each) and graphs.has_values(each)]
    arrays = [each.tobytes() for each in parts if isinstance(each, np.ndarray) and not each.dtype.hasobject]
    return hashlib.sha256(b"".join([*tensors, *arrays])).hexdigest()[:8]


def of_arrays(arrays: Sequence[object]) -> str:
    return fingerprint.digest_of_rows([_column(array) for array in arrays])


def _column(given: object) -> np.ndarray:
    array = graphs.to_array(given)
    is_text = array.dtype.kind in "OSU"
    if array.size > (limit := _MAX_TEXTS if is_text else _MAX_NUMBERS):
        array = array[:: array.size // limit + 1]
    return np.asarray(np.frompyfunc(graphs.lasting_text, 1, 1)(array)) if is_text else array


def _of_files(texts: np.ndarray | bytes, skips_temporary: bool) -> list[str]:
    """The sizes and first bytes of a few of the files that they name, if they name any."""
    names, found = sorted(np.ravel(np.asarray(texts, object))), []
    for name in names[:: len(names) // _SAMPLED_FILES + 1]:
        if skips_temporary and graphs.is_temporary(name):  # Each process may write the same records in its own way.
            continue
        with contextlib.suppress(tf.errors.OpError, ValueError):
            if name.startswith(b"gs://") or os.path.isfile(name):
                with tf.io.gfile.GFile(name, "rb") as file:
                    found.append(f"{file.size()} {hashlib.sha256(file.read(_SAMPLED_BYTES)).hexdigest()}")
    return found


def _plain(value: object) -> object:
    return value if isinstance(value, bool | int | float | str | None) else type(value).__name__
