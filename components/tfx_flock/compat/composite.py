"""Base classes for a distributed dataset of our own, for which TensorFlow's protocols are private."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import tensorflow as tf

from tfx_flock.compat.names import DataParallel

DistributedDataset: Any = DataParallel.dataset.get()
CompositeTensor: Any = DataParallel.composite.get()

_keys = itertools.count()
_divisions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_kinds: dict[str, type] = {}


class Wrapper:
    """A dataset or an iterator together with its division, which can be an argument of a `tf.function`."""

    def __init__(self, division: Any, source: Any, length: int = tf.data.UNKNOWN_CARDINALITY):
        self.division, self.source, self._cardinality = division, source, length
        self._key = vars(division).setdefault("key", next(_keys)), type(self).__name__
        _divisions[self._key[0]], _kinds[self._key[1]] = division, type(self)

    @property
    def _type_spec(self) -> _Spec:
        return _Spec(self._key, tf.type_spec_from_value(self.source))


class _Spec(tf.TypeSpec):  # type: ignore[misc]
    """The type of a `Wrapper`. TensorFlow compares specs by value, so it holds a key and not the division."""

    def __init__(self, key: tuple[int, str], source: tf.TypeSpec) -> None:
        self._key, self._source = key, source

    @property
    def value_type(self) -> type:
        return _kinds[self._key[1]]

    @property
    def _component_specs(self) -> Any:
        return self._source

    def _serialize(self) -> tuple[tuple[int, str], Any]:
        return self._key, self._source

    def _to_components(self, value: Wrapper) -> Any:
        return value.source

    def _from_components(self, source: Any) -> Any:
        return self.value_type(_divisions[self._key[0]], source)
