"""The arithmetic by which one replica's numbers become those of the whole batch.

Keras's losses and metrics are made to give the whole batch's value outright. Any other number that a step
reduces from its own rows is either a mean or a sum over them, and a `Reductions` says which.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

import tensorflow as tf

from tfx_flock.compat.names import DataParallel
from tfx_flock.compat.patching import patched
from tfx_flock.frameworks.tensorflow.data_parallel.rows import Batch, count

_T = TypeVar("_T")
Differentiate = Callable[[object], object]
"""Gives the gradients of a target, given the weight of each of its parts or None."""

INPUT_GRADIENT = "loss differentiated by its inputs"
_SUM = tf.distribute.ReduceOp.SUM


@dataclass(frozen=True)
class Reductions:
    """How the numbers that a step reduces from its rows combine, which follows from how it was written.

    For one process: its loss is a mean over the rows at hand, and it is told that there is one replica.
    With `sums_loss`, for replicas: each computes a part of the loss, and the parts add up.
    """

    sums_loss: bool = False
    is_sum: dict[str, bool] = field(default_factory=dict)
    """For each number that the step has reduced by hand, by its name in `ReplicaStep.combine`."""
    summed_twice: list[str] = field(default_factory=list)
    """The names of the gradients that the step sums itself, for an eager step, which has no graph to show that."""


class ReplicaStep:
    """One replica's part in the step that is being traced, or run eagerly. Each replica has a thread."""

    _thread: ClassVar = threading.local()
    running: ClassVar[ReplicaStep | None] = None
    """For the optimizer, which may start threads of its own."""

    def __init__(self, data: Batch, reductions: Reductions, all_rows: tf.Tensor | None = None) -> None:
        """`all_rows` counts the whole batch's. Where it is not known, finding it out costs a message."""
        self._context = tf.distribute.get_replica_context()
        self.replicas: int = self._context.num_replicas_in_sync
        self.replica = int(tf.get_static_value(self._context.replica_id_in_sync_group))
        self.graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._reductions, self._rows = reductions, count(data)
        self._known_rows = next(leaf for leaf in tf.nest.flatten(data) if tf.is_tensor(leaf)).shape[:1]
        self._inputs = {id(part) for part in tf.nest.flatten(data, expand_composites=True)}
        self._whole: dict[int, tf.Tensor] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._all_rows = None if all_rows is None else tf.cast(all_rows, tf.float32)
        self.totals: dict[int, tf.Tensor] = {}
        """Of the metrics' variables, by id, while all their results are being read."""
        self.is_suspended = self.is_on_whole_batch = False
        self.is_first_here = self.replica % len(self._context.strategy.extended.worker_devices) == 0
        self.visible_replicas = self.replicas if reductions.sums_loss else 1
        self.summed_gradients: list[tf.Tensor] = []
        self.summed_twice: list[str] = []
        self.has_reduced_by_hand = False

    @classmethod
    def in_thread(cls) -> ReplicaStep | None:
        return getattr(cls._thread, "step", None)

    @classmethod
    def current(cls) -> ReplicaStep | None:
        """None inside a nested function or branch, which not every replica need run, or run again."""
        step = cls.in_thread()
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        return step if step and not step.is_suspended and graph is step.graph else None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        ReplicaStep._thread.step = ReplicaStep.running = self
        try:
            yield
        finally:
            ReplicaStep._thread.step = None

    @contextlib.contextmanager
    def as_one_replica(self, suspended: bool = False) -> Iterator[None]:
        before = self.visible_replicas, self.is_suspended
        self.visible_replicas, self.is_suspended = 1, suspended
        try:
            yield
        finally:
            self.visible_replicas, self.is_suspended = before

    def is_local(self, value: object, is_summed: Callable[[tf.Operation], bool] = lambda _op: False) -> bool:
        """Whether `value` depends on this replica's rows, other than through the whole batch's values."""
        if self.graph is None:
            return id(value) not in self._whole
        pending, seen = [part for part in tf.nest.flatten(value, expand_composites=True) if tf.is_tensor(part)], set()
        while pending:
            tensor = pending.pop()
            if id(tensor) in self._inputs:
                return True
            if id(tensor) not in self._whole and tf.is_symbolic_tensor(tensor) and tensor.op not in seen:
                if (tensor is value or tensor.dtype.is_floating) and self._is_made_to_size(tensor):
                    return True
                seen.add(tensor.op)
                pending += [] if is_summed(tensor.op) else tensor.op.inputs
        return False

    def is_summed(self, value: object) -> bool:
        """Whether a value that the step is about to sum is made of gradients that are the whole batch's already."""
        name = self._name(f"sum after {len(self.summed_gradients)} gradients")
        gradients = {id(part) for part in tf.nest.flatten(self.summed_gradients, expand_composites=True)}
        parts = [part for part in tf.nest.flatten(value, expand_composites=True) if tf.is_tensor(part)]
        if self.graph is None:
            return name in self._reductions.summed_twice or all(id(part) in gradients for part in parts)
        if found := _depends_on(parts, gradients) and not self.is_local(value):
            self.summed_twice.append(name)
        return found

    def check_rows(self, user: str, arguments: object) -> None:
        """These go to a loss or a metric, and each of their rows should depend on no other."""

    def all_reduce(self, values: _T) -> _T:
        """The sums over replicas, with no gradient."""
        leaves, reduce = tf.nest.flatten(values), DataParallel.all_reduce.of(self._context.strategy.extended)
        summed = {
            dtype: iter(reduce(_SUM, [tf.stop_gradient(x) for x in leaves if x.dtype == dtype]))
            for dtype in dict.fromkeys(leaf.dtype for leaf in leaves)
        }
        totals: _T = tf.nest.map_structure(lambda leaf: tf.stop_gradient(next(summed[leaf.dtype])), values)
        return totals

    def total(self, part: tf.Tensor) -> tf.Tensor:
        """The sum over replicas. Its gradient is exact once `gradients` has weighed and summed it."""
        if self._all_rows is None:
            whole, self._all_rows = self.all_reduce([part, tf.cast(self._rows, tf.float32)])
        else:
            whole = self.all_reduce(part)
        return self._mark(whole + self._zero_with_gradient_of(part))

    def combine(self, category: str, value: tf.Tensor, is_sum: bool = False) -> tf.Tensor:
        """The whole batch's value of a scalar that the step has reduced from this replica's rows."""
        is_sum, is_local = self._reductions.is_sum.get(self._name(category), is_sum), self.is_local(value)
        self.has_reduced_by_hand |= is_local
        if not (is_sum or is_local):
            return value
        part = tf.cast(value, tf.float32 if value.dtype != tf.float64 else tf.float64)
        # A mean over no rows is NaN.
        part = part if is_sum else tf.math.multiply_no_nan(part, tf.cast(self._fraction(), part.dtype))
        whole = self.total(part)
        return self._mark(tf.cast(whole if value.dtype.is_floating else tf.round(whole), value.dtype))

    def settled(self, value: tf.Tensor) -> tf.Tensor:
        """Passes on a value that is the whole batch's."""
        return self._mark(value)

    def as_written(self, compute: Callable[[], tf.Tensor]) -> tf.Tensor:
        """`compute` gives one process's loss. A step that sums its replicas' losses gets a part of it."""
        with self.as_one_replica():
            loss = compute()
        is_divided = self.visible_replicas > 1 and loss is not None and loss.shape.rank == 0
        return loss / self.visible_replicas if is_divided else loss

    def on_whole_batch(self, function: Callable[..., tf.Tensor], arguments: object) -> tf.Tensor:
        """Calls `function` with all replicas' rows."""
        args, kwargs = tf.nest.map_structure(self._gather, arguments)
        with self.as_one_replica(suspended=True), patched(self, "is_on_whole_batch", True):
            return function(*args, **kwargs)

    def input_gradients(self, differentiate: Differentiate, target: tf.Tensor, sources: object) -> object:
        """The gradients of the whole batch's scalar `target` with respect to this replica's rows."""
        is_sum = self._reductions.is_sum.get(self._name(INPUT_GRADIENT), False)
        self.has_reduced_by_hand |= self.is_local(target)
        is_whole = is_sum if self.is_local(target) else self._reductions.sums_loss
        return differentiate(None if is_whole else tf.cast(self._fraction(), target.dtype))

    def gradients(self, differentiate: Differentiate, target: object, sources: object) -> object:
        """The whole batch's gradients, so that clipping and the test for overflow see what one process would."""
        self.has_reduced_by_hand |= self.is_local(target)
        weight = tf.constant(1.0) if self._reductions.sums_loss else self._fraction()
        own = differentiate(tf.nest.map_structure(lambda t: tf.ones_like(t) * tf.cast(weight, t.dtype), target))
        found = [_zero_unless(weight > 0, gradient) for gradient in tf.nest.flatten(own) if gradient is not None]
        with self.as_one_replica(suspended=True):
            summed = self._context.all_reduce("SUM", found) if found else []
        self.summed_gradients += [self._mark(gradient) for gradient in summed]
        remaining = iter(summed)
        return tf.nest.map_structure(lambda gradient: None if gradient is None else next(remaining), own)

    def _is_made_to_size(self, tensor: tf.Tensor) -> bool:
        """Where the number of rows is known, `ones_like` and the like keep no link to the batch."""
        is_made = tensor.op.type in ("Const", "Fill") or "Random" in tensor.op.type
        rows = self._known_rows
        return bool(is_made and rows.rank and rows.is_fully_defined() and tensor.shape[:1] == rows)

    def _name(self, category: str) -> str:
        self._counts[category] += 1
        return f"{category} {self._counts[category]}"

    def _mark(self, value: tf.Tensor) -> tf.Tensor:
        self._whole |= {id(part): part for part in (value, *tf.nest.flatten(value, expand_composites=True))}
        return value

    def _fraction(self) -> tf.Tensor:
        rows = tf.cast(self._rows, tf.float32)
        if self._all_rows is None:
            self._all_rows = self.all_reduce(rows)
        return tf.math.divide_no_nan(rows, self._all_rows)

    def _zero_with_gradient_of(self, part: tf.Tensor) -> tf.Tensor:
        # Every replica differentiates the same whole, each with a weight that its own part must not keep.
        scale = float(self.replicas) if self._reductions.sums_loss else tf.math.reciprocal_no_nan(self._fraction())

        @tf.custom_gradient  # type: ignore[untyped-decorator]
        def zero(value: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return tf.zeros_like(value), lambda upstream: upstream * tf.cast(scale, upstream.dtype)

        return zero(part)

    def _gather(self, rows: tf.Tensor) -> tf.Tensor:
        if not (tf.is_tensor(rows) and self.is_local(rows)):
            return rows
        if rows.shape.rank == 0:
            return self.combine("argument", rows)
        # A sum of arrays that are zero outside each replica's own rows. Shorter sequences are padded.
        wide = tf.float32 if rows.dtype.is_floating and rows.dtype.size <= 4 else tf.float64
        replica, shape = self.replica, tf.shape(rows)
        shapes = tf.cast(
            self.all_reduce(tf.one_hot(replica, self.replicas, dtype=tf.float64)[:, None] * tf.cast(shape, tf.float64)),
            tf.int32,
        )
        before = tf.concat([[tf.reduce_sum(shapes[:replica, 0])], tf.zeros_like(shape[1:])], 0)
        after = tf.concat([[tf.reduce_sum(shapes[replica + 1 :, 0])], tf.reduce_max(shapes[:, 1:], 0) - shape[1:]], 0)
        whole = tf.cast(self.total(tf.pad(tf.cast(rows, wide), tf.stack([before, after], 1))), rows.dtype)
        whole = self._mark(tf.ensure_shape(whole, tf.TensorShape([None]).concatenate(rows.shape[1:])))
        if (mask := DataParallel.mask.of(rows, None)) is not None:
            DataParallel.mask.set_on(whole, self._gather(mask))
        return whole


def in_step(replacement: Callable[..., _T]) -> Callable[..., _T]:
    """Makes a patch that calls `replacement(step, original, ...)` inside a step, and changes nothing outside one."""

    def choose(original: Callable[..., _T], *args: object, **kwargs: object) -> _T:
        step = ReplicaStep.current()
        return replacement(step, original, *args, **kwargs) if step else original(*args, **kwargs)

    return choose


def can_gather(arguments: object) -> bool:
    tensors = (leaf for leaf in tf.nest.flatten(arguments) if tf.is_tensor(leaf))
    return all(isinstance(leaf, tf.Tensor) and leaf.dtype != tf.string for leaf in tensors)


def _depends_on(tensors: list[tf.Tensor], sources: set[int]) -> bool:
    pending, seen = list(tensors), set()
    while pending and sources:
        if id(tensor := pending.pop()) in sources:
            return True
        if tf.is_symbolic_tensor(tensor) and tensor.op not in seen:
            seen.add(tensor.op)
            pending += tensor.op.inputs
    return False


def _zero_unless(condition: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.where(condition, gradient, tf.zeros_like(gradient))
