"""Refuses a Keras `fit`, `evaluate` or `predict` that could never return, because its data has no end."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import keras
import tensorflow as tf
import tf_keras

from tfx_flock.compat.names import Datasets
from tfx_flock.compat.patching import Patch, patched, together, wrapping
from tfx_flock.compat.table import ENDLESS_DATA, Patches
from tfx_flock.errors import EndlessData
from tfx_flock.frameworks.keras import fits
from tfx_flock.recovery import call_site

_MARK = "tfx_flock_is_endless"
_LIBRARIES = ("keras", "tf_keras", "keras_tuner", "tfx_flock")


@dataclass(frozen=True)
class _Input:
    """An argument that holds data, the one that limits it, and the words in the hooks that could stop its loop."""

    data: str
    steps: str
    hooks: tuple[str, ...]


_INPUTS = {
    "fit": [
        _Input("x", "steps_per_epoch", ("train_batch", "batch")),
        _Input("validation_data", "validation_steps", ("test_batch",)),
    ],
    "evaluate": [_Input("x", "steps", ("test_batch",))],
    "predict": [_Input("x", "steps", ("predict_batch",))],
}


def install(patches: Patches) -> Patch:
    def checked(method: str, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if tf.executing_eagerly() and not (patches.problem(ENDLESS_DATA) or _is_validation(method)):
            with patches.guarding(ENDLESS_DATA), contextlib.suppress(TypeError):  # Keras has words for a wrong call.
                _check(method, inspect.signature(original).bind(*args, **kwargs).arguments, patches.say)
        return original(*args, **kwargs)

    models = (keras.Model, tf_keras.Model)
    calls = [wrapping(model, method, functools.partial(checked, method)) for model in models for method in _INPUTS]
    return together(*calls, _marking_generators())


def is_endless(data: object) -> bool:
    """Only where that is certain."""
    if inspect.isgenerator(data):
        return _never_returns(data)
    if not isinstance(data, tf.data.Dataset):
        return False
    # TensorFlow loses count at a filter, and calls a mixture endless that stops with its shortest part.
    inputs, kind = Datasets.inputs.of(data)(), type(data).__name__
    if data.cardinality() >= 0 or "Take" in kind:
        return False
    if vars(data).get(_MARK) or (_is_called_endless(data) and not any(map(_is_called_endless, inputs))):
        return True
    return bool(inputs) and (any if "Concatenate" in kind else all)(map(is_endless, inputs))


def _is_called_endless(dataset: tf.data.Dataset) -> bool:
    return bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY)


def _is_validation(method: str) -> bool:
    return method != "fit" and fits.is_in_fit()


def _check(method: str, arguments: Mapping[str, object], say: Callable[[str], None]) -> None:
    for given in _INPUTS[method]:
        if arguments.get(given.steps) is not None or not is_endless(arguments.get(given.data)):
            continue
        place = "".join(f" at {line}" for line in call_site.lines()[:1])
        problem = (
            f"{method}(){place} has endless data as `{given.data}`, and no `{given.steps}`, so it would never end."
        )
        if _may_be_stopped(fits.callbacks_in(arguments), given):
            say(f"WARNING: {problem} It goes on, as a callback of yours may stop it.")
            continue
        raise EndlessData(
            f"{problem}\nGive `{given.steps}`, or data that ends: drop repeat(), or read with num_epochs=1. "
            "fn_args.train_steps and eval_steps are None unless train_args and eval_args have num_steps."
        )


def _may_be_stopped(callbacks: list[keras.callbacks.Callback], given: _Input) -> bool:
    listed = [getattr(each, "adapted", each) for each in callbacks]
    # keras-tuner's own callback passes each batch on to the tuner.
    holders = [*listed, *(getattr(each, "tuner", None) for each in listed)]
    names = [f"on_{words}_{moment}" for words in given.hooks for moment in ("begin", "end")]
    hooks = [hook for holder in holders for name in names if (hook := getattr(holder, name, None))]
    return any(str(getattr(hook, "__module__", "")).partition(".")[0] not in _LIBRARIES for hook in hooks)


def _never_returns(generator: object) -> bool:
    """Python compiles no `return` into a function that cannot leave its `while True`."""
    return not any(each.opname in ("RETURN_VALUE", "RETURN_CONST") for each in dis.get_instructions(generator))  # type: ignore[arg-type]


@contextlib.contextmanager
def _marking_generators() -> Iterator[None]:
    original = tf.data.Dataset.from_generator

    @functools.wraps(original)
    def from_generator(generator: object, *args: object, **kwargs: object) -> tf.data.Dataset:
        dataset = original(generator, *args, **kwargs)
        if inspect.isfunction(generator) and inspect.isgeneratorfunction(generator) and _never_returns(generator):
            setattr(dataset, _MARK, True)
        return dataset

    with patched(tf.data.Dataset, "from_generator", staticmethod(from_generator)):
        yield
