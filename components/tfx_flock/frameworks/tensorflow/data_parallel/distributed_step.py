"""Runs a model's `train_step` or `test_step` on all the replicas of all workers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf
import tf_keras

from tfx_flock.compat.names import DataParallel, DataParallelKeras3
from tfx_flock.compat.patching import patched
from tfx_flock.errors import ConfigError
from tfx_flock.frameworks.keras import variables
from tfx_flock.frameworks.tensorflow import tracing
from tfx_flock.frameworks.tensorflow.data_parallel import (
    EXACT_VARIABLE,
    agreement,
    batches,
    losses,
    must_be_exact,
    probing,
    rows,
    throughput,
    updates,
)
from tfx_flock.frameworks.tensorflow.data_parallel.replica_step import Reductions, ReplicaStep
from tfx_flock.frameworks.tensorflow.data_parallel.rows import Batch, BatchSpec
from tfx_flock.frameworks.tensorflow.workers import StrategyWorkers

StepFunction = Callable[[Batch], object]
_Prepared = Callable[[Batch, list[tf.Tensor]], object]
"""Takes each replica's rows, and their total number if that is known."""
_Signature = tuple[BatchSpec, list[tf.TensorSpec]]

_BATCH_NORMS = (keras.layers.BatchNormalization, tf_keras.layers.BatchNormalization)
_SYNCHRONISED = {"synchronized": True, "fused": False, DataParallel.takes_no_rows.name: lambda: False}
_SAMPLED_ROWS = 16
_log = logging.getLogger(__name__)

_traced_next = {ends: tf.function(lambda iterator: next(iterator), autograph=False) for ends in (False, True)}
"""TensorFlow would reuse a fetch from endless data for data that ends, where workers must agree on when."""


@dataclasses.dataclass(frozen=True)
class _Finding:
    """What the chief's check of a step has found."""

    reductions: Reductions
    refusal: str | None = None


class DistributedStep:
    """A model's `train_step` or `test_step`, on all replicas.

    Fetching and running are two graphs: in one, ops that need no data would run even when none is left.
    """

    def __init__(
        self,
        model: keras.Model,
        workers: StrategyWorkers,
        function: StepFunction,
        autograph: bool,
        counter: tf.Variable | None = None,
    ) -> None:
        self._workers = workers
        self._model, self._strategy, self._counter = model, model.distribute_strategy, counter
        # An optimizer cannot reach the other replicas from inside a nested function.
        self._function = getattr(function, "python_function", function)
        self._autograph = autograph or self._function is not function
        self._by_spec: list[tuple[_Signature, _Prepared]] = []
        if model.jit_compile:
            _log.warning("jit_compile has no effect here, as XLA cannot compile a step that spans workers.")

    def __call__(self, iterator: tf.distribute.DistributedIterator, count: int) -> object:
        logs = None
        for _ in range(count):
            began = time.monotonic()
            try:
                batch, all_rows, get_sample = self._fetch(iterator)
            except (tf.errors.OutOfRangeError, StopIteration):
                if logs is None:
                    raise StopIteration from None
                break
            waiting, signature = time.monotonic() - began, (iterator.element_spec, [rows.COUNT] * len(all_rows))
            function = next((function for known, function in self._by_spec if known == signature), None)
            if function is None or (must_be_exact() and self._model not in agreement.compared):
                logs = self._begin(function, signature, get_sample)(batch, all_rows)
                continue
            logs = function(batch, all_rows)
            if all_rows and "train" in self._name():
                throughput.METER.on_step(int(all_rows[0].numpy()), waiting, time.monotonic() - began)
        return logs

    def _fetch(self, iterator: tf.distribute.DistributedIterator) -> tuple[Batch, list[tf.Tensor], Callable[[], Batch]]:
        """The replicas' rows, their total number if that is known, and what gives the chief a batch to check on."""
        if isinstance(iterator, batches.SharedIterator):
            fetched = iterator.fetch()
            return fetched.divided, [fetched.all_rows], lambda: iterator.division.whole(fetched.source)
        batch = _traced_next[bool(DataParallel.may_end.of(iterator))](iterator)
        return batch, [], lambda: self._strategy.experimental_local_results(batch)[0]

    def _begin(self, function: _Prepared | None, signature: _Signature, get_sample: Callable[[], Batch]) -> _Prepared:
        """All that comes before the first step of a fit, or the first on a new kind of batch."""
        sample = self._shared_sample(get_sample, rows.of_one_replica(signature[0]))
        must_compare = must_be_exact() and self._model not in agreement.compared
        if must_compare:
            agreement.mend_weights(self._model, self._workers)
        if function is None:
            function, reductions = self._prepare(signature, sample)
        if must_compare:
            agreement.check(self._model, self._workers, sample)
        if (signature, function) not in self._by_spec:
            self._check_update(reductions, signature, sample)
            self._by_spec.append((signature, function))
        return function

    def _shared_sample(self, get_sample: Callable[[], Batch], spec: BatchSpec) -> Batch:
        """The first rows of the chief's batch, on every worker. All of it, if its rows cannot be told apart."""
        data, any_size = b"", rows.resized(spec, None)
        if self._workers.rank == 0:
            sample = tf.nest.map_structure(_as_given, get_sample())
            has_rows = all(leaf.shape.rank for leaf in tf.nest.flatten(sample) if tf.is_tensor(leaf))
            if has_rows and rows.are_even(sample):
                sample = rows.cut(sample, any_size, tf.constant(0), tf.minimum(rows.count(sample), _SAMPLED_ROWS))
            data = rows.pack(sample).numpy()
        return rows.unpack(self._workers.all_gather_bytes(data)[0], any_size)

    def _prepare(self, signature: _Signature, sample: Batch) -> tuple[_Prepared, Reductions]:
        """Traced on the dataset's shapes, not a batch's: a worker that retraced alone would wait forever."""
        spec = signature[0]
        if self._model.run_eagerly:
            # This makes the variables that the check needs. If it fails, so will the check, which then says why.
            with contextlib.suppress(Exception), tracing.paused(self._strategy):
                tf.function(self._make_variables, autograph=False).get_concrete_function(spec)
            reductions = self._agree_on_reductions(spec, sample, is_needed=True)
            return functools.partial(self._run, reductions), reductions
        function, steps = self._trace(Reductions(), signature)
        reductions = self._agree_on_reductions(spec, sample, is_needed=any(step.has_reduced_by_hand for step in steps))
        if reductions.sums_loss or any(reductions.is_sum.values()):
            function, _ = self._trace(reductions, signature)
        return function, reductions

    def _check_update(self, reductions: Reductions, signature: _Signature, sample: Batch) -> None:
        """Keras's own steps do nothing to their gradients, so for them the check of the loss is enough."""
        if not must_be_exact() or losses.is_builtin(self._function):
            return

        def alone(batch: Batch) -> object:
            with self._batch_norms(**_SYNCHRONISED):
                return self._strategy.experimental_local_results(self._on_replicas(updates.AloneStep, batch, []))[0]

        spec, jointly = rows.of_one_replica(signature[0]), functools.partial(self._run, reductions, all_rows=[])
        if difference := updates.difference(self._model, self._workers, sample, spec, alone, jointly):
            advice = "Take the gradients with tape.gradient in the step itself, and leave summing them to the optimizer"
            raise self._refusal(f"{difference}. {advice}")

    def _trace(self, reductions: Reductions, signature: _Signature) -> tuple[_Prepared, list[ReplicaStep]]:
        steps: list[ReplicaStep] = []

        def run(batch: Batch, all_rows: list[tf.Tensor]) -> object:
            return self._run(reductions, batch, all_rows, steps)

        traced = tf.function(run, input_signature=signature, autograph=False)
        try:
            concrete = traced.get_concrete_function()
        except RuntimeError as error:
            if "merge_call" not in str(error):
                raise
            raise self._refusal(
                "BatchNormalization or an optimizer must reach the other workers from inside a tf.function or a "
                "tf.cond of your own. Remove that, as the step is compiled anyway"
            ) from error
        weights = self._own_weights() if must_be_exact() else []
        if weight := probing.assigned_from_rows(weights, concrete.graph, steps[-1]):
            raise self._refusal(f"it sets {weight} from its worker's rows alone. Use one worker")
        return traced, steps

    def _own_weights(self) -> list[tf.Variable]:
        """All but those that the workers keep in step by themselves."""
        norms = (layer for layer in variables.layers(self._model) if isinstance(layer, _BATCH_NORMS))
        synchronised = {id(weight) for layer in norms for weight in layer.weights}
        return [weight for weight in self._model.weights if id(weight) not in synchronised]

    def _make_variables(self, batch: Batch) -> None:
        self._on_replicas(lambda data: probing.ProbeStep(data, Reductions()), batch, [])

    def _probe(self, make_step: Callable[[Batch], ReplicaStep], batch: Batch) -> None:
        trainable = (DataParallelKeras3 if isinstance(self._model, keras.Model) else DataParallel).trainable
        with self._batch_norms(**{trainable.name: False}):  # So that no row depends on another.
            self._on_replicas(make_step, batch, [])

    def _agree_on_reductions(self, spec: BatchSpec, sample: Batch, is_needed: bool) -> Reductions:
        """Unless they are needed, the check only looks for rows that depend on each other."""

        def decide() -> _Finding:
            try:
                with tracing.paused(self._strategy):
                    reductions = probing.find_reductions(self._probe, sample, rows.of_one_replica(spec))
                return _Finding(dataclasses.replace(reductions, sums_loss=reductions.sums_loss and is_needed))
            except probing.Inexact as error:
                return _Finding(Reductions(), str(error))
            except Exception as error:
                _log.info("The check of %s failed.", self._name(), exc_info=True)
                cause = f"it could not be checked on a few rows ({str(error).strip()[-300:]})"
                if is_needed and must_be_exact():
                    return _Finding(Reductions(), cause)
                _log.warning("The loss of %s may differ from one process's: %s.", self._name(), cause)
                return _Finding(Reductions(sums_loss=is_needed))

        found = self._workers.broadcast(_Finding, decide)
        if found.refusal:
            advice = "Compute it in a Keras Loss or Metric, which sees the whole batch, or use one worker"
            raise self._refusal(f"{found.refusal}. {advice}")
        return found.reductions

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(
            f"Several workers cannot give one process's result for {self._name()}: {reason}. To let each "
            f"worker use its own rows, give the backend env={{'{EXACT_VARIABLE}': '0'}}."
        )

    def _name(self) -> str:
        return f"{type(self._model).__name__}.{getattr(self._function, '__name__', 'step')}"

    def _run(
        self, reductions: Reductions, batch: Batch, all_rows: list[tf.Tensor], steps: list[ReplicaStep] | None = None
    ) -> object:
        """`all_rows` is empty unless the whole batch was at hand to count."""
        with self._batch_norms(**(_SYNCHRONISED if must_be_exact() else {})):
            logs = self._on_replicas(
                lambda data: ReplicaStep(data, reductions, *all_rows), batch, [] if steps is None else steps
            )
        if self._counter is not None:
            self._counter.assign_add(1)
        return self._strategy.experimental_local_results(logs)[0]

    def _on_replicas(self, make_step: Callable[[Batch], ReplicaStep], batch: Batch, steps: list[ReplicaStep]) -> object:
        def on_replica(data: Batch) -> object:
            data = tf.nest.map_structure(_as_given, data)
            steps.append(step := make_step(data))
            function = tf.autograph.experimental.do_not_convert(self._function)
            if self._autograph and not tf.executing_eagerly():
                function = _converted(self._function)
            with step.active():
                logs = function(data)
                if not isinstance(logs, dict):
                    return logs
                return {
                    name: step.combine(f"logged value {name!r}", value) if _is_scalar(value) else value
                    for name, value in logs.items()
                }

        try:
            return self._strategy.run(on_replica, args=(batch,))
        finally:
            ReplicaStep.running = None

    @contextlib.contextmanager
    def _batch_norms(self, **settings: object) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in variables.layers(self._model):
                for name, value in settings.items() if isinstance(layer, _BATCH_NORMS) else ():
                    if hasattr(layer, name):
                        stack.enter_context(patched(layer, name, value))
            yield


def _converted(function: StepFunction) -> StepFunction:
    """AutoGraph converts it when it is called, although its caller is ours and is not converted."""
    enabled = type(DataParallel.conversion.get()())(DataParallel.conversion_status.get())
    converted: StepFunction = DataParallel.convert.get()(function, enabled)
    return converted


def _as_given(leaf: object) -> object:
    return None if isinstance(leaf, tf.experimental.Optional) else leaf


def _is_scalar(value: object) -> bool:
    return (
        isinstance(value, tf.Tensor) and value.shape.rank == 0 and (value.dtype.is_floating or value.dtype.is_integer)
    )
