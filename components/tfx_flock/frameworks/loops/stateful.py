"""The objects that keep state of their own, and so are restored in place."""

from __future__ import annotations

import random
import sys
from typing import TYPE_CHECKING, cast

import keras
import numpy as np

from tfx_flock.frameworks.torch import modules, tensors

if TYPE_CHECKING:
    import torch

_OF_KERAS = (keras.Layer, keras.Optimizer, keras.Metric, keras.Variable, keras.random.SeedGenerator)


def is_stateful(thing: object) -> bool:
    has_state_dict = all(callable(getattr(type(thing), name, None)) for name in ("state_dict", "load_state_dict"))
    return has_state_dict or is_generator(thing) or isinstance(thing, _OF_KERAS)


def is_generator(thing: object) -> bool:
    kinds = (random.Random, np.random.Generator, np.random.RandomState)
    in_torch = getattr(sys.modules.get("torch"), "Generator", ())
    return isinstance(thing, (*kinds, in_torch)) and not isinstance(thing, random.SystemRandom)


def is_stateless_loader(thing: object) -> bool:
    """Accelerate's loaders have a `state_dict` that only their stateful kind can answer."""
    return getattr(thing, "use_stateful_dataloader", None) is False


def keras_variables(thing: object) -> list[keras.Variable]:
    if isinstance(thing, keras.Variable | keras.random.SeedGenerator):
        return [getattr(thing, "state", thing)]
    if not isinstance(thing, _OF_KERAS):
        return []
    return [*thing.variables, *keras_variables(getattr(thing, "optimizer", None))]


def arrays_of(thing: object) -> list[object]:
    """Those that it trains or keeps, other than an optimizer's own."""
    if modules.is_module(thing):
        module = cast("torch.nn.Module", thing)
        return [*module.parameters(), *module.buffers()]
    in_groups = [each for group in getattr(thing, "param_groups", ()) for each in group["params"]]
    return [*in_groups, *(variable.value for variable in keras_variables(thing))]


def capture(thing: torch.optim.Optimizer | keras.Layer) -> object:
    if isinstance(thing, random.Random):
        return thing.getstate()
    if isinstance(thing, np.random.Generator):
        return thing.bit_generator.state
    if is_generator(thing):
        return thing.get_state()
    own = modules.capture(thing) if modules.is_module(thing) else None
    if isinstance(thing, _OF_KERAS):
        return [own, [variable.value for variable in keras_variables(thing)]]
    # An optimizer may train tensors that no module holds.
    return own or [thing.state_dict(), [(each, modules.gradient_of(each)) for each in arrays_of(thing)]]


def restore(thing: torch.optim.Optimizer | keras.Layer, state: torch.Tensor) -> None:
    if isinstance(thing, random.Random):
        thing.setstate(state)
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = state
    elif is_generator(thing):
        thing.set_state(state)
    elif isinstance(thing, _OF_KERAS):
        if state[0]:
            modules.restore(thing, state[0])
        for variable, value in zip(keras_variables(thing), state[1], strict=True):
            variable.assign(value)
    elif modules.is_module(thing):
        modules.restore(thing, state)
    else:
        thing.load_state_dict(state[0])
        for present, (value, gradient) in zip(arrays_of(thing), state[1], strict=True):
            tensors.refill(present, value).grad = gradient
