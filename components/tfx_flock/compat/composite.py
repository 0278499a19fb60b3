"""Base classes for a distributed dataset of our own, for which TensorFlow's protocols are private."""

from __future__ import annotations

from typing import Any, ClassVar

import tensorflow as tf

from tfx_flock.compat.names import DataParallel

DistributedDataset: Any = DataParallel.dataset.get()
CompositeTensor: Any = DataParallel.composite.get()


class Wrapper:
    """A dataset or an iterator together with its strategy, which can be an argument of a `tf.function`."""

    def __init__(self, strategy: tf.distribute.Strategy, source: Any, length: int = tf.data.UNKNOWN_CARDINALITY):
        self.strategy, self.source, self._cardinality = strategy, source, length
        _Spec.makers[id(strategy), type(self).__name__] = type(self), strategy

    @property
    def _type_spec(self) -> _Spec:
        return _Spec((id(self.strategy), type(self).__name__), tf.type_spec_from_value(self.source))


class _Spec(tf.TypeSpec):  # type: ignore[misc]
    """The type of a `Wrapper`. TensorFlow compares specs by value, so it holds a key and not the strategy."""

    makers: ClassVar[dict[tuple[int, str], tuple[type, Any]]] = {}

    def __init__(self, key: tuple[int, str], source: tf.TypeSpec) -> None:
        self._key, self._source = key, source

    @property
    def value_type(self) -> type:
        return self.makers[self._key][0]

    @property
    def _component_specs(self) -> Any:
        return self._source

    def _serialize(self) -> tuple[tuple[int, str], Any]:
        return self._key, self._source

    def _to_components(self, value: Wrapper) -> Any:
        return value.source

    def _from_components(self, source: Any) -> Any:
        return self.value_type(self.makers[self._key][1], source)
