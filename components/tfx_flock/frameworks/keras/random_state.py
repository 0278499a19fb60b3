"""The process-wide random generators that training code draws from."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import random
import types
from collections.abc import Callable, Iterator, Mapping
from typing import cast

import keras
import numpy as np
import tensorflow as tf

from tfx_flock import jsonable
from tfx_flock.compat.names import Keras3, Seeds, State, Tracing
from tfx_flock.compat.patching import Patch, on_import, together, wrapping
from tfx_flock.compat.table import Patches
from tfx_flock.frameworks.tensorflow import dataset_ops
from tfx_flock.frameworks.tensorflow.data_parallel.replica_step import ReplicaStep
from tfx_flock.frameworks.torch import generators as torch_generators
from tfx_flock.jsonable import Json, JsonObject

_KERAS = "global_seed_generator"
_SEED_GAP = 1_000_003
MAX_SEEDED_OPS = 10_000
"""TensorFlow keeps a kernel for each pair of seeds, for ever."""

_for_unseeded = random.Random()
_seeded_by_user: set[object] = set()
"""Of the modules `random` and `np.random`."""


def capture() -> JsonObject:
    return cast(JsonObject, jsonable.plain(capture_quickly()))


def capture_quickly() -> Mapping[str, object]:
    """Not yet as JSON, since every trial calls it."""
    found: dict[str, object] = {name: generator.getstate() for name, generator in _of_python().items()}
    with contextlib.suppress(ValueError):
        found["numpy"] = np.random.get_state()
    if Keras3.get_global.exists() and (generator := Keras3.get_global.get()(_KERAS)):
        found["keras"] = keras.ops.convert_to_numpy(generator.state.value)
    return found | torch_generators.capture()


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
    torch_generators.restore(saved)


def move_op_seeds() -> None:
    """For eager ops whose seeds training must not meet again, since TensorFlow keeps a state for each."""
    if generator := _of_python().get("tensorflow"):
        generator.seed()


def seed_unseeded(text: str) -> None:
    """Both Kerases draw their initial weights from Python's generator."""
    random.seed(text)
    np.random.seed(random.getrandbits(32))
    _for_unseeded.seed(f"{text} for the unseeded")
    _seeded_by_user.clear()
    torch_generators.seed(_seed_for_torch())


def _seed_for_torch() -> int:
    """It takes no draw, so the others are the same whether or not PyTorch is in use."""
    return hash(_for_unseeded.getstate()[1]) % 2**63


def draw_apart(rank: int) -> random.Random:
    """From here on, each worker draws numbers of its own from the generators that the user's code has not seeded."""
    own = random.Random(f"{_for_unseeded.random()} {rank}")
    for module in (random, np.random):
        if module not in _seeded_by_user:
            module.seed(own.getrandbits(32))
            _seeded_by_user.discard(module)
    return own


def draw_all_apart(rank: int) -> None:
    """As `draw_apart`, also for PyTorch and for the generators that are yet to be made."""
    _for_unseeded.seed(draw_apart(rank).random())
    torch_generators.seed_unless_users(_seed_for_torch())


def _noting_seeds(seeded: set[object]) -> Patch:
    def note(module: object, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        seeded.add(module)
        return original(*args, **kwargs)

    setters = ((random, "seed"), (random, "setstate"), (np.random, "seed"), (np.random, "set_state"))
    return together(*(wrapping(module, name, functools.partial(note, module)) for module, name in setters))


@contextlib.contextmanager
def drawing_alike(shared: str, own: str) -> Iterator[None]:
    """Inside, all processes with one `shared` draw alike. Then `own` seeds what the user's code has not seeded."""
    seeded: set[object] = set()
    seed_unseeded(shared)
    with _noting_seeds(seeded):
        yield
    _for_unseeded.seed(f"{own} for the unseeded")
    if random not in seeded:
        random.seed(own)
    if np.random not in seeded:
        np.random.seed(_for_unseeded.getrandbits(32))
    _seeded_by_user.intersection_update(seeded)
    torch_generators.seed_unless_users(_seed_for_torch())
    dataset_ops.reshuffle(None, _for_unseeded)


@contextlib.contextmanager
def seeding_unseeded(_patches: Patches) -> Iterator[None]:
    """Gives seeds to eager `tf.random` ops, shuffles and new generators, which would take theirs from the machine."""
    pid, numbers = os.getpid(), itertools.count()
    _for_unseeded.seed()  # Workers are forked from one process.

    def draw(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        is_unseeded = "seed" in kwargs and not (kwargs["seed"] or kwargs.get("seed2"))
        step = ReplicaStep.in_thread()
        is_in_eager_step = step is not None and step.graph is None  # Workers' dropout should differ.
        if is_unseeded and tf.executing_eagerly() and not is_in_eager_step and next(numbers) < MAX_SEEDED_OPS:
            kwargs |= {name: _for_unseeded.randrange(1, 2**31) for name in ("seed", "seed2")}
        return original(*args, **kwargs)

    def default_rng(original: Callable[..., object], seed: object = None) -> object:
        # Forked loaders must not all get the same one.
        return original(_for_unseeded.getrandbits(128) if seed is None and os.getpid() == pid else seed)

    def fresh_state(_original: object, shape: list[int], dtype: tf.DType = tf.int64) -> tf.Tensor:
        return tf.constant([_for_unseeded.getrandbits(31) for _ in range(math.prod(shape))], dtype, shape)

    def seed_torch(_torch: object) -> Patch:
        torch_generators.seed(_seed_for_torch())
        return contextlib.nullcontext()

    ops = (Tracing.uniform, Tracing.uniform_int, Tracing.normal, Tracing.truncated_normal, Tracing.shuffle)
    generators = (Tracing.fresh_state.wrapping(fresh_state), wrapping(np.random, "default_rng", default_rng))
    others = (dataset_ops.install(_for_unseeded), _noting_seeds(_seeded_by_user), on_import("torch", seed_torch))
    with together(*(op.wrapping(draw) for op in ops), *generators, *others):
        yield


@contextlib.contextmanager
def shifted(_patches: Patches, number: int) -> Iterator[None]:
    """Starts all generators afresh, and moves each seed that is set inside. Each `number` gives other draws."""

    def shift(seed: object) -> object:
        return (int(cast(int, seed)) + number * _SEED_GAP) % 2**31 if isinstance(seed, int | np.integer) else seed

    def seed_shifted(seed_at: int, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        return original(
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
    before = State.global_seed.get()()
    try:
        with (
            wrapping(random, "seed", functools.partial(seed_shifted, 1)),
            wrapping(np.random, "seed", functools.partial(seed_shifted, 1)),
            Tracing.set_seed.wrapping(functools.partial(seed_shifted, 2)),
            Seeds.python_random.patched(in_tf_keras),
            on_import("torch", lambda torch: wrapping(torch, "manual_seed", functools.partial(seed_shifted, 1))),
        ):
            tf.random.set_seed(before)
            yield
    finally:
        tf.random.set_seed(before)


def _of_python() -> dict[str, random.Random]:
    """TensorFlow's and tf_keras's exist once a seed is set."""
    generators = {
        "python": cast(random.Random, random),
        "unseeded": _for_unseeded,
        "tensorflow": State.op_seeds.of(State.context.get()(), None),
        "tf_keras": getattr(State.seed_generator.get(), "generator", None),
    }
    return {name: generator for name, generator in generators.items() if generator is not None}
