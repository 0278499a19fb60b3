"""Runs a model in the middle of its fit, and takes back what that has changed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import keras

from tfx_flock.frameworks.keras import fits, random_state, variables
from tfx_flock.frameworks.tensorflow import datasets, tracing


@contextlib.contextmanager
def undone(model: keras.Model, found: Iterable[variables.Variable], data: object) -> Iterator[None]:
    """Takes back changes to those variables, to the layers' numbers and to the generators. `data` is the fit's."""
    # TensorFlow copies a value only if it is then changed.
    values = [(copy, copy.read_value()) for variable in found for copy in variable.copies]
    attributes, states = variables.attributes(model), random_state.capture()
    if fits.are_concurrent() or datasets.runs_python(data):
        # Another thread goes on drawing meanwhile, and must not get the same numbers twice.
        states = {name: state for name, state in states.items() if name not in ("python", "numpy")}
    try:
        with tracing.paused(model.distribute_strategy):
            yield
    finally:
        for copy, value in values:
            copy.assign(value, read_value=False)
        variables.set_attributes(model, attributes)
        random_state.restore(states)
