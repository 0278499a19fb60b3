"""Two gaps in keras-tuner's `HyperParameters`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras_tuner

_RETRIEVE = keras_tuner.HyperParameters._retrieve


def keep_namesakes() -> None:
    """Where two conditions each declare `units`, stock code lets the inactive one delete the value."""

    def ensure_active_values(self: Any) -> None:
        for hp in self.space:
            if self.is_active(hp):
                if hp.name not in self.values:
                    self.values[hp.name] = hp.random_sample()
            elif not self.is_active(hp.name):
                self.values.pop(hp.name, None)

    keras_tuner.HyperParameters.ensure_active_values = ensure_active_values


def on_declaration(listener: Callable[[Any], None]) -> None:
    """Shows each `hp.Int(...)` and the like as written. Stock code drops it once the name is known."""

    def retrieve(self: Any, hp: Any) -> Any:
        listener(hp)
        return _RETRIEVE(self, hp)

    keras_tuner.HyperParameters._retrieve = retrieve
