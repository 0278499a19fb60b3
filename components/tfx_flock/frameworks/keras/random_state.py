"""The process-wide random generators that training code draws from."""

from __future__ import annotations

import contextlib
import functools
import random
import types
from collections.abc import Callable, Iterator, Mapping
from typing import cast

import keras
import numpy as np
import tensorflow as tf

from tfx_flock import jsonable
from tfx_flock.compat.names import Keras3, Seeds, State, Tracing
from tfx_flock.compat.patching import wrapping
from tfx_flock.compat.table import Patches
from tfx_flock.jsonable import Json, JsonObject

_KERAS = "global_seed_generator"
_SEED_GAP = 1_000_003


def capture() -> JsonObject:
    return cast(JsonObject, jsonable.plain(capture_quickly()))


def capture_quickly() -> Mapping[str, object]:
    """Not yet as JSON, since every trial calls it."""
    found: dict[str, object] = {name: generator.getstate() for name, generator in _of_python().items()}
    with contextlib.suppress(ValueError):
        found["numpy"] = np.random.get_state()
    if Keras3.get_global.exists() and (generator := Keras3.get_global.get()(_KERAS)):
        found["keras"] = np.asarray(generator.state)
    return found


def restore(saved: Mapping[str, Json]) -> None:
    for name, generator in _of_python().items():
        if name in saved:
            version, words, spare = cast(tuple[int, list[int], float | None], saved[name])
            generator.setstate((version, tuple(words), spare))
    if isinstance(state := saved.get("numpy"), list):
        np.random.set_state(tuple(state))
    if "keras" in saved:
        if not Keras3.get_global.get()(_KERAS):
            Keras3.set_global.get()(_KERAS, keras.random.SeedGenerator(0))
        Keras3.get_global.get()(_KERAS).state.assign(saved["keras"])


def seed_unseeded(text: str) -> None:
    """Both Kerases draw their initial weights from Python's generator."""
    random.seed(text)
    np.random.seed(random.getrandbits(32))


@contextlib.contextmanager
def shifted(_patches: Patches, number: int) -> Iterator[None]:
    """Starts all generators afresh, and moves each seed that is set inside. Each `number` gives other draws."""

    def shift(seed: object) -> object:
        return (int(cast(int, seed)) + number * _SEED_GAP) % 2**31 if isinstance(seed, int | np.integer) else seed

    def seed_shifted(seed_at: int, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        original(
            *map(shift, args[:seed_at]),
            *args[seed_at:],
            **{name: shift(each) if name in ("a", "seed") else each for name, each in kwargs.items()},
        )

    seed_unseeded(f"again {number}")
    for name, generator in _of_python().items():
        generator.seed(f"again {number} {name}")
    Keras3.set_global.get()(_KERAS, None)
    in_tf_keras = types.SimpleNamespace(
        seed=lambda seed: random.seed(seed), Random=lambda seed: random.Random(cast(int, shift(seed)))
    )
    before = Seeds.global_seed.get()()
    try:
        with (
            wrapping(random, "seed", functools.partial(seed_shifted, 1)),
            wrapping(np.random, "seed", functools.partial(seed_shifted, 1)),
            Tracing.set_seed.wrapping(functools.partial(seed_shifted, 2)),
            Seeds.python_random.patched(in_tf_keras),
        ):
            tf.random.set_seed(before)
            yield
    finally:
        tf.random.set_seed(before)


def _of_python() -> dict[str, random.Random]:
    """TensorFlow's and tf_keras's exist once a seed is set."""
    generators = {
        "python": cast(random.Random, random),
        "tensorflow": State.op_seeds.of(State.context.get()(), None),
        "tf_keras": getattr(State.seed_generator.get(), "generator", None),
    }
    return {name: generator for name, generator in generators.items() if generator is not None}
