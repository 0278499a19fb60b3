"""Watches a step being traced, for the state that it has beside its model's variables.

A seeded `tf.random` op, as in tf_keras's Dropout, counts its draws where nothing can read or set them. So a variable
counts along, and after a restart a stateless op draws the very same numbers from that count.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from tfx_flock.compat.names import Tracing
from tfx_flock.compat.patching import Patch, together
from tfx_flock.compat.table import CHECKPOINTS, Patches
from tfx_flock.frameworks.tensorflow.graphs import STAND_IN

UNSAVED_PREFIX = "tfx_flock_unsaved"
"""Begins the name of a variable of ours that each process keeps for itself."""

_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_COUNTS_PER_NUMBER = 256
"""How far those ops move Philox's counter for each number that they draw."""
_STEP_GRAPHS = ("train_function", "test_function", "one_step_on_data", "run")
"""An export may hold any other graph, and would fail on a variable that the model does not own."""
_SEEDS_KEPT = 10_000
_NEVER_RUN = re.compile("tmp|.*scratch_graph.*")
_CHANGES_A_RESOURCE = re.compile(r"LookupTable(Insert|Remove).*|Queue.*|Simple.*OnExample.*")


@dataclass
class StepState:
    """The state that one training or validation step turned out to have when it was traced."""

    used: dict[int, tf.Variable] = field(default_factory=dict)
    """In the order of their first use."""
    counters: list[tf.Variable] = field(default_factory=list)
    """One for each seeded op."""
    obstacle: str | None = None
    """State that cannot be saved."""
    graph: Callable[[], tf.Graph | None] = lambda: None
    """Its last trace, unless it runs eagerly."""


@dataclass
class _Watch:
    """What is being watched in one thread, and in the threads that it starts for its replicas."""

    step: StepState | None = None
    strategy: tf.distribute.Strategy | None = None
    is_resuming: bool = False
    is_paused: bool = False


@dataclass
class _Counts:
    """Seeded ops so far."""

    traced: int = 0
    repeated_eagerly: int = 0
    """Those that were run with the seed that they had before."""


counts = _Counts()
_watches: dict[int, _Watch] = {}
_counters: list[weakref.ref[tf.Variable]] = []
_eager_seeds: set[object] = set()
_unwatched: weakref.WeakSet[object] = weakref.WeakSet()
_by_step: weakref.WeakKeyDictionary[object, StepState] = weakref.WeakKeyDictionary()


def install(patches: Patches) -> Patch:
    draws = (Tracing.uniform, Tracing.uniform_int, Tracing.normal, Tracing.truncated_normal)
    return together(
        Tracing.add_op.wrapping(functools.partial(_add_op, patches)),
        Tracing.handle.wrapping(functools.partial(_handle, patches)),
        Tracing.set_seed.wrapping(_set_seed),
        *(draw.wrapping(_draw) for draw in draws),
    )


def state_of(step: object) -> StepState:
    return _by_step.setdefault(step, StepState())


def has_unwatched_draws(model: object) -> bool:
    """Whether one of its steps was traced with a seeded op at any time but a `fit`'s first step."""
    return model in _unwatched


def watching(step: object, strategy: tf.distribute.Strategy, is_resuming: bool) -> Patch:
    return _in_this_thread(_Watch(state_of(step), strategy, is_resuming))


def paused(strategy: tf.distribute.Strategy | None) -> Patch:
    """For a trace or a call that is no part of training."""
    return _in_this_thread(_Watch(strategy=strategy, is_paused=True))


@contextlib.contextmanager
def _in_this_thread(watch: _Watch) -> Iterator[None]:
    thread = threading.get_ident()
    outer, _watches[thread] = _watches.get(thread), watch
    try:
        yield
    finally:
        del _watches[thread]
        if outer:
            _watches[thread] = outer


def _current() -> _Watch:
    if not isinstance(threading.current_thread(), Tracing.replica_thread.get()):
        return _watches.get(threading.get_ident()) or _Watch()
    found = [watch for watch in list(_watches.values()) if watch.strategy is tf.distribute.get_strategy()]
    for watch in found if len(found) > 1 else ():
        if watch.step:
            watch.step.obstacle = "another thread traced a step under the same strategy at the same time"
    return found[0] if found else _Watch()


def _handle(patches: Patches, original: Callable[[tf.Variable], tf.Tensor], variable: tf.Variable) -> tf.Tensor:
    """Every op on a variable asks for this."""
    handle = original(variable)
    if _watches:
        with patches.guarding(CHECKPOINTS):
            is_real = handle is not None and not tf.is_symbolic_tensor(handle)
            if (step := _current().step) and is_real and _is_state(variable):
                step.used.setdefault(id(handle), variable)
                _note_graph(step)
    return handle


def _note_graph(step: StepState) -> None:
    """The outermost that is a step's."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        if graph.name in _STEP_GRAPHS:
            step.graph = weakref.ref(graph)
        graph = graph.outer_graph


def _is_state(variable: tf.Variable) -> bool:
    return not isinstance(variable, Tracing.unread_variable.get()) and not variable.name.startswith(UNSAVED_PREFIX)


def _draw(original: Callable[..., tf.Tensor], *args: object, **kwargs: object) -> tf.Tensor:
    is_seeded_eagerly = (kwargs.get("seed") or kwargs.get("seed2")) and tf.executing_eagerly()
    if is_seeded_eagerly and _current().is_paused:  # TensorFlow keeps one state for each pair of seeds.
        kwargs |= {"seed": 0, "seed2": 0}
    elif is_seeded_eagerly:
        key = (original, str(kwargs.get("seed")), str(kwargs.get("seed2")))
        counts.repeated_eagerly += key in _eager_seeds
        if len(_eager_seeds) >= _SEEDS_KEPT:
            _eager_seeds.clear()
        _eager_seeds.add(key)
    return original(*args, **kwargs)


def _set_seed(original: Callable[..., None], runtime: object, seed: int | None) -> None:
    """It starts every seeded op again."""
    original(runtime, seed)
    _eager_seeds.clear()
    _counters[:] = [counter for counter in _counters if counter() is not None]
    with tf.init_scope():
        for counter in (each for reference in _counters if (each := reference()) is not None):
            counter.assign(0)


def _add_op(
    patches: Patches,
    original: Callable[..., tuple[object, ...]],
    op_type_name: str,
    name: str | None = None,
    **arguments: object,
) -> tuple[object, ...]:
    added = original(op_type_name, name, **arguments)
    is_seeded = any(isinstance(seed := arguments.get(key), int | np.integer) and seed for key in ("seed", "seed2"))
    if is_seeded or _CHANGES_A_RESOURCE.fullmatch(op_type_name):
        with patches.guarding(CHECKPOINTS):
            *rest, op, outputs = added
            added = (*rest, op, _note_state(op, is_seeded) or outputs)
    return added


def _note_state(op: tf.Operation, is_seeded: bool) -> list[tf.Tensor] | None:
    """Returns the outputs to use instead of the op's own, if any."""
    watch, graph = _current(), op.graph
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    if watch.is_paused or not graph.building_function or graph.name.startswith("Dataset_"):
        return None
    if not is_seeded:
        if watch.step:
            watch.step.obstacle = f"its step changes state through {op.type}, which is no variable"
        return None
    if Tracing.is_in_xla.get()(op.graph):  # XLA ignores seeds.
        return None
    counts.traced += 1
    if watch.step and op.type in _STATELESS and graph.name in _STEP_GRAPHS:
        return _count_draws(watch.step, op, watch.is_resuming)
    if _NEVER_RUN.fullmatch(graph.name):
        return None
    if watch.step:
        watch.step.obstacle = f"its step has a seeded {op.type} op in {graph.name}, whose state cannot be read"
        return None
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name.endswith(("train_step", "test_step")) and "self" in frame.f_locals:
            _unwatched.add(frame.f_locals["self"])
    return None


def _count_draws(step: StepState, op: tf.Operation, is_resuming: bool) -> list[tf.Tensor] | None:
    with tf.init_scope(), tf.device("CPU:0"):  # `tf.Variable` would be mirrored inside a scope.
        counter = Tracing.plain_variable.get()(0, dtype=tf.int64, trainable=False)
    _counters.append(weakref.ref(counter))
    step.counters.append(counter)
    shape, *bounds = op.inputs
    size = tf.reduce_prod(tf.cast(shape, tf.int64)) * _COUNTS_PER_NUMBER
    before = counter.assign_add(size) - size
    if not is_resuming:
        return None
    with op.graph.name_scope(f"{op.name}/{STAND_IN}/"):
        seed, seed2 = (tf.constant(op.get_attr(key), tf.int64) for key in ("seed", "seed2"))
        options = dict(zip(("minval", "maxval"), bounds, strict=True)) if bounds else {"dtype": op.outputs[0].dtype}
        drawn = getattr(tf.raw_ops, _STATELESS[op.type])(
            shape=shape,
            key=tf.bitcast([seed], tf.uint64),
            counter=tf.bitcast([before, seed2], tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
            **options,
        )
    drawn.set_shape(op.outputs[0].shape)
    return [drawn]
