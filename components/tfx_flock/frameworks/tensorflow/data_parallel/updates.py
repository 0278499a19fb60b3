"""Compares what a step does on all workers with what it would do in one process, on a few rows.

Optimizers are given their gradients and apply nothing, since Adam's first update would hide a wrong scale.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from tfx_flock.compat.names import Keras3
from tfx_flock.compat.patching import Patch, patched, together
from tfx_flock.frameworks.keras import python_state, reachable, side_effects, variables
from tfx_flock.frameworks.keras.variable import Variable
from tfx_flock.frameworks.tensorflow.data_parallel import rehearsal, rows
from tfx_flock.frameworks.tensorflow.data_parallel.replica_step import Reductions, ReplicaStep
from tfx_flock.frameworks.tensorflow.data_parallel.rows import Batch, BatchSpec
from tfx_flock.frameworks.tensorflow.workers import StrategyWorkers

Run = Callable[[Batch], object]
"""Runs the step on this worker's replicas, and gives the first one's logs."""
Effects = dict[str, np.ndarray]

ROWS_FOR_A_REPLICA = 4
_GRADIENT = "the gradient of"


class AloneStep(ReplicaStep):
    """A replica that is given the whole batch, and takes itself for the only one."""

    def __init__(self, data: Batch) -> None:
        super().__init__(data, Reductions())
        self.is_suspended = True
        self.summed_gradients.append(tf.constant(0))  # An optimizer then sums none.

    def combine(self, category: str, value: tf.Tensor, is_sum: bool = False) -> tf.Tensor:
        return value


def difference(
    model: keras.Model, workers: StrategyWorkers, sample: Batch, spec: BatchSpec, alone: Run, jointly: Run
) -> str | None:
    """The first number that differs. None also if the step cannot be run like this.

    Every worker must call it at the same point, with the same sample. `spec` describes a replica's batches.
    """
    replicas, known = workers.size * workers.devices, rows.known_size(spec)
    size = known or min(ROWS_FOR_A_REPLICA, -(-int(rows.count(sample)) // replicas))
    reach = functools.partial(reachable.of_parts, variables.parts(model), [])
    with python_state.undone(reach), side_effects.undone(model, [], None):
        reference = None
        try:
            starts = range(workers.rank * workers.devices * size, replicas * size, size)[: workers.devices]
            divided = _Rehearsal(model, jointly, spec, [rows.some(sample, start, start + size) for start in starts])
            with _without_peers(workers.strategy):
                whole = [rows.some(sample, 0, replicas * size)] * workers.devices
                single = _Rehearsal(model, alone, rows.resized(spec, known and known * replicas), whole)
            if not (rehearsal.reaches_peers(single.graph) or rehearsal.has_lasting_effects(single.graph)):
                first, again = single.run(), single.run()
                reference = None if _first_difference(first, again, 1e-4) else first
        except Exception:
            logging.getLogger(__name__).info("The step's update cannot be checked.", exc_info=True)
        if not all(workers.all_gather(bool, reference is not None)) or reference is None:
            return None
        found = _first_difference(reference, divided.run(), 0.1 if rehearsal.has_half_precision(single.graph) else 0.01)
    return next(filter(None, workers.all_gather(str, found or "")), None)


class _Rehearsal:
    """One trace of the step, and the rows that each replica gives it."""

    def __init__(self, model: keras.Model, run: Run, spec: BatchSpec, parts: list[Batch]) -> None:
        index = variables.VariableIndex().add({"model": model})
        self._names = {
            id(each.copies[0].handle): getattr(each.given, "path", each.given.name) for each in index.variables.values()
        }
        self._batch = rows.on_replicas(parts)

        def step(batch: Batch) -> dict[str, tf.Tensor]:
            gradients: dict[str, tf.Tensor] = {}
            with rehearsal.tracing(), self._noting_gradients(index.optimizers.values(), gradients):
                logs = run(batch)
            shown = logs.items() if isinstance(logs, dict) else ()
            scalars = {name: each for name, each in shown if isinstance(each, tf.Tensor) and each.shape.rank == 0}
            return gradients | {f"the log {name!r}": each for name, each in scalars.items() if each.dtype.is_numeric}

        self._function = tf.function(step, input_signature=[rows.for_replicas(spec, len(parts))], autograph=False)
        self.graph = self._function.get_concrete_function().graph

    def run(self) -> Effects:
        changed = rehearsal.changed_by(self.graph, self.graph.variables)
        weights = [each for each in changed if each.dtype.is_floating and not Variable.of(each).is_per_replica]
        with rehearsal.set_back(changed):
            for each in changed:
                if each.aggregation == tf.VariableAggregation.SUM and Variable.of(each).is_per_replica:
                    each.assign(tf.zeros_like(each))  # A metric's totals so far lie on all the replicas.
            before = [each.read_value() for each in weights]
            effects = self._function(self._batch)
            for number, (each, old) in enumerate(zip(weights, before, strict=True)):
                effects[f"the change of {self._names.get(id(each.handle), f'variable {number}')}"] = _summary(
                    each - old
                )
        return {name: np.asarray(tf.cast(each, tf.float64)) for name, each in effects.items()}

    def _noting_gradients(self, optimizers: Iterable[keras.Optimizer], found: dict[str, tf.Tensor]) -> Patch:
        def note(grads_and_vars: Iterable[tuple[tf.Tensor, tf.Variable]], *_: object, **__: object) -> None:
            step = ReplicaStep.in_thread()
            for gradient, variable in grads_and_vars if step and step.is_first_here else ():
                if gradient is not None:
                    name = self._names.get(id(Variable.of(variable).copies[0].handle), variable.name)
                    found[f"{_GRADIENT} {name} ({len(found) + 1})"] = _summary(gradient)

        def apply(
            optimizer: keras.Optimizer, gradients: Sequence[tf.Tensor], trainable_variables: Sequence[tf.Variable] = ()
        ) -> None:
            note(zip(gradients, trainable_variables or Keras3.trained.of(optimizer), strict=True))

        patches = [patched(each, "apply_gradients", note) for each in optimizers]
        patches += [
            patched(each, "apply", functools.partial(apply, each))
            for each in optimizers
            if isinstance(each, keras.Optimizer)
        ]
        return together(*patches)


@contextlib.contextmanager
def _without_peers(strategy: tf.distribute.Strategy) -> Iterator[None]:
    def own(value: object) -> object:
        return strategy.experimental_local_results(value)[0]

    extended, context = strategy.extended, tf.distribute.ReplicaContext
    with (
        patched(context, "all_reduce", lambda _self, reduce_op, value, options=None: value),
        patched(context, "all_gather", lambda _self, value, axis, options=None: value),
        patched(extended, "reduce_to", lambda reduce_op, value, destinations, options=None: own(value)),
        patched(extended, "batch_reduce_to", lambda reduce_op, pairs, options=None: [own(each) for each, _ in pairs]),
    ):
        yield


def _summary(tensor: tf.Tensor) -> tf.Tensor:
    """A weighted sum over a table's rows, which is the same for a sparse gradient and a dense one."""
    is_sparse = isinstance(tensor, tf.IndexedSlices)
    values = tf.cast(tensor.values if is_sparse else tensor, tf.float32)
    if not is_sparse and (values.shape.rank or 0) < 2:
        return values
    places = tensor.indices if is_sparse else tf.range(tf.shape(values)[0])
    return tf.tensordot(tf.cos(tf.cast(places, tf.float32)), values, 1)


def _first_difference(wanted: Effects, found: Effects, tolerance: float) -> str | None:
    sizes = {name: float(np.linalg.norm(each)) for name, each in wanted.items() if np.isfinite(each).all()}
    largest = max((size for name, size in sizes.items() if name.startswith(_GRADIENT)), default=0)
    for name, size in sorted(sizes.items(), key=lambda item: not item[0].startswith(_GRADIENT)):
        # A gradient that should be zero is made of rounding errors.
        floor = 1e-5 + (largest * tolerance / 10 if name.startswith(_GRADIENT) else 0)
        is_comparable = name in found and found[name].shape == wanted[name].shape
        if is_comparable and not np.linalg.norm(found[name] - wanted[name]) <= tolerance * size + floor:
            return f"{name} has the size {np.linalg.norm(found[name]):.4g} on a few rows, and {size:.4g} in one process"
    return None
