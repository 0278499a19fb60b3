"""Finds out how the numbers that a step reduces by hand combine across replicas.

The step is run on a few rows, and on two unequal parts of them. A number that is the parts' weighted mean, or
their sum, can be combined exactly. One that is neither, such as the root of a mean, cannot. Only the ops that
those numbers need are run, and any variable that they change is set back.

The rows that reach a loss or a metric are checked likewise, through a number that is a sum over them unless one
depends on another.
"""

from __future__ import annotations

import contextlib
import math
import re
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import keras
import tensorflow as tf

from tfx_flock.frameworks.tensorflow.data_parallel import must_be_exact, rehearsal, rows
from tfx_flock.frameworks.tensorflow.data_parallel.replica_step import (
    INPUT_GRADIENT,
    Differentiate,
    Reductions,
    ReplicaStep,
)
from tfx_flock.frameworks.tensorflow.data_parallel.rows import Batch, BatchSpec

_T = TypeVar("_T")

_MAX_ROWS = 11
_GRADIENT = "differentiated loss"
_ROWS = "rows given to the"
_TERM = ", term "
_STAND_IN = 0.01
"""For a value that is the whole batch's already. Small, so that it hides no other term."""
_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(Path(__file__).parents[3]))

Numbers = dict[str, float]
Trace = Callable[[Callable[[Batch], ReplicaStep], Batch], object]
"""Traces the step on a batch, with what the given function makes for each local replica."""


class Inexact(Exception):
    """The error for a step that cannot give one process's result. The message names the number at fault."""


class _WrittenForReplicas(Exception):
    """The step reaches the other replicas by itself."""


class ProbeStep(ReplicaStep):
    """A replica's part in a trial run of the step, which keeps each number instead of combining it."""

    def __init__(self, data: Batch, reductions: Reductions) -> None:
        super().__init__(data, reductions)
        self.visible_replicas = min(self.visible_replicas, 2)  # One for each part.
        self.numbers: dict[str, tf.Tensor] = {}
        self.places: dict[str, str] = {}

    def all_reduce(self, values: _T) -> _T:
        return values

    def total(self, part: tf.Tensor) -> tf.Tensor:
        return part

    def combine(self, category: str, value: tf.Tensor, is_sum: bool = False) -> tf.Tensor:
        name, is_local = self._name(category), self.is_local(value)
        # What a metric has accumulated is no part of this batch, and reading it needs the other workers.
        if is_local or not category.startswith("logged"):
            self.numbers[name], self.places[name] = tf.cast(value, tf.float64), _place_in_user_code()
            # One term of another kind can be too small to show on a few rows.
            self.numbers |= {f"{name}{_TERM}{number}": term for number, term in enumerate(_terms(value))}
        return self.settled(value) if is_local else value

    def check_rows(self, user: str, arguments: object) -> None:
        tensors = (leaf for leaf in tf.nest.flatten(arguments) if isinstance(leaf, tf.Tensor) and leaf.shape.rank)
        for tensor in (leaf for leaf in tensors if leaf.dtype.is_numeric and self.is_local(leaf)):
            name, size = self._name(f"{_ROWS} {user}"), tf.abs(tf.cast(tensor, tf.float64))
            self.numbers[name], self.places[name] = tf.reduce_sum(tf.math.log1p(size) * size), _place_in_user_code()

    def settled(self, value: tf.Tensor) -> tf.Tensor:
        return tf.cast(_STAND_IN, value.dtype)

    def on_whole_batch(self, function: Callable[..., tf.Tensor], arguments: object) -> tf.Tensor:
        # Only the result's type matters, and the function may need to run eagerly.
        with contextlib.suppress(Exception):
            return super().on_whole_batch(function, arguments)
        return tf.constant(0.0)

    def input_gradients(self, differentiate: Differentiate, target: tf.Tensor, sources: object) -> object:
        self.combine(INPUT_GRADIENT, target)
        return tf.nest.map_structure(lambda source: _STAND_IN * tf.ones_like(source), sources)

    def gradients(self, differentiate: Differentiate, target: object, sources: object) -> object:
        self.combine(_GRADIENT, sum(tf.reduce_sum(tf.cast(part, tf.float32)) for part in tf.nest.flatten(target)))
        zeros = tf.nest.map_structure(lambda source: tf.zeros(source.shape, source.dtype), sources)
        self.summed_gradients += map(self._mark, tf.nest.flatten(zeros))
        return zeros

    def _gather(self, rows: tf.Tensor) -> tf.Tensor:
        return super()._gather(rows) if tf.is_tensor(rows) and rows.shape.rank == 0 else rows


def find_reductions(trace: Trace, batch: Batch, spec: BatchSpec) -> Reductions:
    """`batch` holds some rows, and `spec` describes a replica's batches.

    Raises:
        Inexact: unless the user has accepted that.
    """
    if not (count := int(rows.count(batch))):
        return Reductions()
    count = min(max(count, 3), _MAX_ROWS)

    def numbers(runner: _Runner, start: int, stop: int) -> Numbers:
        return runner.run(rows.some(batch, start, stop))

    alone, misfits = _Runner(trace, Reductions(), spec), []
    try:
        wanted, again = numbers(alone, 0, count), numbers(alone, 0, count)
        if not all(_is_close(value, [again[name]], alone.tolerance / 10) for name, value in wanted.items()):
            raise ValueError("It draws random numbers inside a tf.function of its own.")
        for runner in (alone, _Runner(trace, Reductions(sums_loss=True), spec)):
            cuts = {cut / count: (numbers(runner, 0, cut), numbers(runner, cut, count)) for cut in {1, count * 2 // 3}}
            reductions, misfit = _fit(wanted, cuts, runner.reductions.sums_loss, alone.tolerance)
            reductions.summed_twice.extend(runner.summed_twice)
            if misfit is None:
                return reductions
            misfits.append((reductions, misfit))
    except _WrittenForReplicas:
        return Reductions(sums_loss=True, summed_twice=alone.summed_twice)
    # A misfit in a log says less about how the step was written than one in its loss.
    reductions, misfit = min(misfits, key=lambda pair: (pair[1].startswith(_GRADIENT), not pair[0].sums_loss))
    if must_be_exact():
        fault = "depend on each other" if misfit.startswith(_ROWS) else "is neither a mean nor a sum over rows"
        raise Inexact(f"the {misfit.rpartition(' ')[0]}{alone.places[misfit]} {fault}")
    return reductions


def assigned_from_rows(weights: list[tf.Variable], graph: tf.Graph, step: ReplicaStep) -> str | None:
    """The name of a weight that a traced step sets from one replica's rows, so that the workers' would differ."""
    inner = {id(outer): id(placeholder) for outer, placeholder in graph.captures}
    names: dict[int | None, str] = {}
    for weight in weights:
        variable = weight.value if isinstance(weight, keras.Variable) else weight
        if isinstance(variable, tf.Variable) and variable.synchronization != tf.VariableSynchronization.ON_READ:
            name = getattr(weight, "path", weight.name)
            names |= {inner.get(id(copy.handle)): name for copy in getattr(variable, "values", ())}
    for op in graph.get_operations():
        is_update = re.fullmatch(r"Assign\w*VariableOp|ResourceScatter\w+", op.type) and id(op.inputs[0]) in names
        if is_update and step.is_local(op.inputs[1:], lambda source: source.type.startswith("Collective")):
            return names[id(op.inputs[0])]
    return None


def _fit(
    wanted: Numbers, cuts: dict[float, tuple[Numbers, Numbers]], sums_loss: bool, tolerance: float
) -> tuple[Reductions, str | None]:
    """The best reductions of this kind, and the name of a number that they cannot combine, if any.

    `cuts` holds the numbers of two parts, by the first part's fraction of the rows.
    """
    kinds: dict[str, list[tuple[bool, bool]]] = {}
    for name, value in wanted.items():
        whole = name.partition(_TERM)[0]
        if (
            all(_count_terms(whole, part) == _count_terms(whole, wanted) for pair in cuts.values() for part in pair)
            or name == whole
        ):
            pairs = [(fraction, first[name], second[name]) for fraction, (first, second) in cuts.items()]
            is_mean = all(_is_close(value, [a * fraction, b * (1 - fraction)], tolerance) for fraction, a, b in pairs)
            is_sum = all(_is_close(value, [a, b], tolerance) for _, a, b in pairs)
            kinds.setdefault(whole, []).append((is_mean, is_sum))
    reductions, misfits = Reductions(sums_loss), []
    for name, terms in kinds.items():
        is_mean, is_sum = map(all, zip(*terms, strict=True))
        if name.startswith(_GRADIENT):
            fits = is_sum if sums_loss else is_mean
        elif name.startswith(_ROWS):
            fits = is_sum
        else:
            fits, reductions.is_sum[name] = is_mean or is_sum, is_sum and not is_mean
        if not fits:
            misfits.append(name)
    return reductions, min(misfits, key=lambda name: not name.startswith(_GRADIENT), default=None)


def _count_terms(name: str, numbers: Numbers) -> int:
    return sum(other.startswith(name + _TERM) for other in numbers)


def _terms(value: tf.Tensor) -> list[tf.Tensor]:
    """The scalars that `value` is a sum of, but for their signs."""
    inputs = value.op.inputs if tf.is_symbolic_tensor(value) else []
    kind = value.op.type if inputs and inputs[0].shape.rank == 0 else None
    if kind in ("Add", "AddV2", "AddN", "Sub"):
        return [term for part in inputs for term in _terms(part)]
    if kind in ("Identity", "Cast", "Sum", "Mean", "Neg", "EnsureShape") and inputs[0].dtype.is_floating:
        return _terms(inputs[0])
    if kind in ("RealDiv", "DivNoNan"):
        return [tf.math.divide_no_nan(term, tf.cast(inputs[1], tf.float64)) for term in _terms(inputs[0])]
    if kind == "Mul":
        left, right = map(_terms, inputs)
        if min(len(left), len(right)) == 1:
            return [a * b for a in left for b in right]
    return [tf.cast(value, tf.float64)]


def _is_close(value: float, terms: list[float], tolerance: float) -> bool:
    return not math.isfinite(value) or abs(value - sum(terms)) <= tolerance * sum(map(abs, terms))


class _Runner:
    """Gives a step's numbers for a batch."""

    def __init__(self, trace: Trace, reductions: Reductions, spec: BatchSpec) -> None:
        self.reductions, self._trace, self._spec = reductions, trace, spec
        self._functions: dict[int | None, tf.types.experimental.ConcreteFunction] = {}
        self.places: dict[str, str] = {}
        self.summed_twice: list[str] = []
        self._changed: list[tf.Variable] = []
        self.tolerance = 1e-3

    def run(self, batch: Batch) -> Numbers:
        if not self._functions:
            with contextlib.suppress(Exception):  # The step may need to know its batch's size.
                self._functions[None] = self._build(None)
        size = None if None in self._functions else int(rows.count(batch))
        if size not in self._functions:
            self._functions[size] = self._build(size)
        tensors = [part for part in tf.nest.flatten(batch, expand_composites=True) if part is not None]
        with rehearsal.set_back(self._changed):
            return {name: float(value) for name, value in self._functions[size](*tensors).items()}

    def _build(self, size: int | None) -> tf.types.experimental.ConcreteFunction:
        spec = rows.resized(self._spec, size)
        flat = [part for leaf in tf.nest.flatten(spec) if hasattr(leaf, "shape") for part in _components(leaf)]
        probes: list[ProbeStep] = []

        def make_probe(data: Batch) -> ProbeStep:
            probes.append(ProbeStep(data, self.reductions))
            return probes[-1]

        def trace(*tensors: tf.Tensor) -> None:
            graph, remaining = tf.compat.v1.get_default_graph(), iter(tensors)
            batch = tf.nest.map_structure(
                lambda leaf: (
                    tf.nest.map_structure(lambda _: next(remaining), leaf, expand_composites=True)
                    if hasattr(leaf, "shape")
                    else None
                ),
                spec,
            )
            graph.name = "check"  # tf_keras takes a "wrapped_function" for TensorFlow 1 code.
            with rehearsal.tracing(for_zeros=_STAND_IN):
                self._trace(make_probe, batch)

        wrapped = tf.compat.v1.wrap_function(trace, flat)
        self.places, self.summed_twice = probes[0].places, probes[0].summed_twice
        function = wrapped.prune(wrapped.graph.inputs[: len(flat)], probes[0].numbers)
        self._changed += rehearsal.changed_by(function.graph, wrapped.graph.variables)
        if rehearsal.reaches_peers(function.graph):
            raise _WrittenForReplicas
        if rehearsal.has_half_precision(function.graph):
            self.tolerance = 3e-2
        return function


def _components(spec: tf.TypeSpec) -> list[tf.TensorSpec]:
    return list(tf.nest.flatten(spec, expand_composites=True))


def _place_in_user_code() -> str:
    frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith((*_LIBRARIES, "<"))]
    frames = [frame for frame in frames if "__autograph_generated" not in frame.filename]
    return f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
