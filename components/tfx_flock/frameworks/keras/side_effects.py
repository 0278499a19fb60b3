"""Runs a model in the middle of its fit, and takes back what that has changed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import keras

from tfx_flock.frameworks.keras import backends, fits, random_state, variables
from tfx_flock.frameworks.keras.variable import Variable
from tfx_flock.frameworks.tensorflow import datasets, tracing


@contextlib.contextmanager
def undone(model: keras.Model, found: Iterable[Variable], data: object) -> Iterator[None]:
    """Takes back changes to those variables, to the layers' numbers and to the generators. `data` is the fit's."""
    attributes, states = variables.attributes(model), random_state.capture()
    if fits.are_concurrent() or datasets.runs_python(data):
        # Another thread goes on drawing meanwhile, and must not get the same numbers twice.
        states = {name: state for name, state in states.items() if name not in ("python", "numpy")}
    with contextlib.ExitStack() as undo:
        undo.callback(random_state.restore, states)
        undo.callback(variables.set_attributes, model, attributes)
        for variable in found:
            undo.enter_context(variable.undone())
        with tracing.paused(backends.strategy_of(model)):
            yield
