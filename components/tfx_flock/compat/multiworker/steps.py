"""Runs `train_step` and `test_step` across workers, for Keras 3 and tf_keras.

Upstream, Keras 3 fails on `PerReplica` values, and both average each replica's own mean, which is wrong when
replicas hold different numbers of rows.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
import tf_keras
from tensorflow.python.distribute import input_lib, values

from tfx_flock.compat import autograph, tracing, versions
from tfx_flock.compat.multiworker import batches, check, hooks, wire
from tfx_flock.compat.multiworker.share import Plan, Share
from tfx_flock.compat.patching import patched, wrap, wrapped
from tfx_flock.errors import ConfigError

_BATCH_NORMS = (keras.layers.BatchNormalization, tf_keras.layers.BatchNormalization)
_log = logging.getLogger(__name__)


def install() -> None:
    for name in ("train", "test"):
        wrap(tf_keras.Model, f"make_{name}_function", functools.partial(_make_tf_keras_function, name))
    if keras.backend.backend() != "tensorflow":
        return
    for name in ("fit", "evaluate", "train_on_batch", "test_on_batch"):
        wrap(keras.Model, name, _checked)
    if not hooks.is_supported_keras():
        return
    from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

    TFDatasetAdapter.num_batches = property(wrapped(TFDatasetAdapter.num_batches.fget, _most_batches))
    wrap(keras.Model, "_maybe_symbolic_build", _build_from_spec)
    wrap(keras.Model, "_make_function", _make_keras_function)
    for name in ("predict", "predict_on_batch"):
        wrap(keras.Model, name, _predict_locally)


def refusal(model: Any) -> str | None:
    """Why this Keras 3 model cannot be trained under its strategy."""
    if isinstance(model.distribute_strategy, tf.distribute.ParameterServerStrategy):
        return versions.NO_PARAMETER_SERVERS
    if not wire.spans_workers(model.distribute_strategy):
        return None
    if not hooks.is_supported_keras():
        return versions.keras_problem(keras.__version__) or "several workers need Keras's TensorFlow backend"
    optimizer = getattr(model, "optimizer", None)
    for variable in (*model.weights, *getattr(optimizer, "variables", ())):
        if not model.distribute_strategy.extended.variable_created_in_scope(variable.value):
            return f"{variable.path} was made outside the strategy's scope. Build and compile the model inside it"
    if stateful := [layer.name for layer in model._flatten_layers() if getattr(layer, "stateful", False)]:
        return f"the stateful layer {stateful[0]} needs every row of each batch. Use one worker"
    if getattr(getattr(optimizer, "inner_optimizer", optimizer), "gradient_accumulation_steps", None):
        return "gradient_accumulation_steps does not work across workers. Use a larger batch instead"
    return None


def _checked(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if reason := refusal(model):
        raise ConfigError(f"Keras 3 cannot give the right result here: {reason}.")
    return original(model, *args, **kwargs)


def _most_batches(original: Any, adapter: Any) -> int | None:
    """Workers that make their own datasets must take the same number of steps, or they wait for each other."""
    own, dataset = original(adapter), adapter._dataset
    if not (isinstance(dataset, input_lib.DistributedDatasetsFromFunction) and wire.spans_workers(dataset._strategy)):
        return own  # type: ignore[no-any-return]
    strategy = dataset._strategy
    counts = strategy.gather(strategy.run(lambda: tf.constant([-1 if own is None else own], tf.int64)), axis=0).numpy()
    return None if counts.min() < 0 else int(counts.max())


def _build_from_spec(original: Any, model: Any, iterator: Any = None, data_batch: Any = None) -> Any:
    """Upstream takes a batch for this, which a generator then lacks, and which moves a shuffle on."""
    if iterator is None or not wire.spans_workers(model.distribute_strategy):
        return original(model, iterator=iterator, data_batch=data_batch)
    if model.run_eagerly:
        return None  # Its losses and metrics may not be traceable.
    spec = _of_one_replica(iterator._distributed_dataset.element_spec)
    batch = tf.nest.map_structure(lambda leaf: leaf if hasattr(leaf, "shape") else None, spec)
    with contextlib.suppress(RuntimeError):  # A model with a step of its own need have no `call`.
        original(model, data_batch=batch)
    return None


def _of_one_replica(spec: Any) -> Any:
    return tf.nest.map_structure(
        lambda leaf: leaf._value_specs[0] if isinstance(leaf, values.PerReplicaSpec) else leaf, spec
    )


def _predict_locally(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Each worker holds the whole model, so each can predict every row without its peers."""
    if not wire.spans_workers(model.distribute_strategy):
        return original(model, *args, **kwargs)
    if tf.distribute.has_strategy():
        raise ConfigError("Keras 3 cannot `predict` inside a multi-worker scope. Call it after the `with` block.")
    with patched(model, "_distribute_strategy", None):
        return original(model, *args, **kwargs)


def _make_keras_function(original: Any, model: Any, step: Callable[[Any], Any]) -> Any:
    if not wire.spans_workers(model.distribute_strategy):
        return original(model, step)
    run = _Step(model, step, autograph=False)

    def function(iterator: Any) -> Any:
        if not isinstance(iterator, tf.distribute.DistributedIterator):  # From `train_on_batch`.
            rows = tf.data.Dataset.from_tensors(tf.nest.map_structure(_as_tensor, next(iterator)))
            return run(iter(model.distribute_strategy.experimental_distribute_dataset(rows)), 1)
        return run(iterator, model.steps_per_execution)

    return function


def _as_tensor(leaf: Any) -> Any:
    is_double = getattr(leaf, "dtype", None) == "float64"
    return tf.cast(leaf, keras.config.floatx()) if is_double else leaf


def _make_tf_keras_function(name: str, original: Any, model: Any, force: bool = False) -> Any:
    if not wire.spans_workers(model.distribute_strategy):
        return original(model, force)
    if force or getattr(model, f"{name}_function") is None:
        run = _Step(model, getattr(model, f"{name}_step"), autograph=True, counter=getattr(model, f"_{name}_counter"))
        count = model._steps_per_execution
        is_fixed = count.numpy() == 1 and not model.autotune_steps_per_execution  # As upstream. Reading it is slow.
        setattr(model, f"{name}_function", lambda iterator: run(iterator, 1 if is_fixed else int(count.numpy())))
    return getattr(model, f"{name}_function")


_traced_next = {ends: tf.function(lambda iterator: next(iterator), autograph=False) for ends in (False, True)}
"""TensorFlow would reuse a fetch from endless data for data that ends, where workers must agree on when."""


class _Step:
    """A model's `train_step` or `test_step`, on all replicas.

    Fetching and stepping are two graphs: in one, ops that need no data would run even when none is left.
    """

    def __init__(self, model: Any, step: Any, autograph: bool, counter: Any = None) -> None:
        self._model, self._strategy, self._counter = model, model.distribute_strategy, counter
        # An optimizer cannot reach the other replicas from inside a nested function.
        self._step = getattr(step, "python_function", step)
        self._autograph = autograph or self._step is not step
        self._by_spec: list[tuple[Any, Callable[..., Any]]] = []
        if model.jit_compile:
            _log.warning("jit_compile has no effect here, as XLA cannot compile a step that spans workers.")

    def __call__(self, iterator: Any, steps: int) -> Any:
        logs = None
        for _ in range(steps):
            try:
                if isinstance(iterator, batches.SharedIterator):
                    batch, sample, *all_rows = iterator.next_with_whole()
                else:
                    batch = _traced_next[bool(iterator._enable_get_next_as_optional)](iterator)
                    sample, all_rows = self._strategy.experimental_local_results(batch)[0], []
            except (tf.errors.OutOfRangeError, StopIteration):
                if logs is None:
                    raise StopIteration from None
                break
            function = self._prepared((iterator.element_spec, [batches.COUNT] * len(all_rows)), sample)
            logs = function(batch, all_rows)
        return logs

    def _prepared(self, signature: tuple[Any, Any], sample: Any) -> Callable[..., Any]:
        """Traced on the dataset's shapes, not a batch's: a worker that retraced alone would wait forever."""
        for known, function in self._by_spec:
            if known == signature:
                return function
        spec = signature[0]
        if self._model.run_eagerly:
            # This makes the variables that the check needs. If it fails, so will the check, which then says why.
            with contextlib.suppress(Exception), tracing.paused():
                tf.function(self._make_variables, autograph=False).get_concrete_function(spec)
            function = functools.partial(self._run, self._agree_on_plan(spec, sample, is_needed=True))
        else:
            function, shares = self._trace(Plan(), signature)
            plan = self._agree_on_plan(spec, sample, is_needed=any(share.has_reduced_by_hand for share in shares))
            if plan.sums_loss or any(plan.is_sum.values()):
                function, _ = self._trace(plan, signature)
        self._by_spec.append((signature, function))
        return function

    def _trace(self, plan: Plan, signature: tuple[Any, Any]) -> tuple[Any, list[Share]]:
        shares: list[Share] = []

        def run(batch: Any, all_rows: list[Any]) -> Any:
            return self._run(plan, batch, all_rows, shares)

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
        weights = self._own_weights() if wire.must_be_exact() else []
        if weight := check.assigned_from_rows(weights, concrete.graph, shares[-1]):
            raise self._refusal(f"it sets {weight} from its worker's rows alone. Use one worker")
        return traced, shares

    def _own_weights(self) -> list[Any]:
        """All but those that the workers keep in step by themselves."""
        norms = (layer for layer in self._model._flatten_layers() if isinstance(layer, _BATCH_NORMS))
        synchronised = {id(weight) for layer in norms for weight in layer.weights}
        return [weight for weight in self._model.weights if id(weight) not in synchronised]

    def _make_variables(self, batch: Any) -> None:
        self._on_replicas(lambda data: check.Probe(data, Plan()), batch, [])

    def _probe(self, make_share: Callable[[Any], Share], batch: Any) -> list[Share]:
        shares: list[Share] = []
        with self._batch_norms(_trainable=False):  # So that no row depends on another.
            self._on_replicas(make_share, batch, shares)
        return shares

    def _agree_on_plan(self, spec: Any, sample: Any, is_needed: bool) -> Plan:
        """Unless a plan `is_needed`, the check only looks for rows that depend on each other."""

        def decide() -> dict[str, Any]:
            try:
                with tracing.paused():
                    plan = check.find_plan(self._probe, sample, _of_one_replica(spec))
                return dataclasses.asdict(dataclasses.replace(plan, sums_loss=plan.sums_loss and is_needed))
            except check.Inexact as error:
                return {"refusal": str(error)}
            except Exception as error:
                _log.info("The check of %s failed.", self._name(), exc_info=True)
                cause = f"it could not be checked on a few rows ({str(error).strip()[-300:]})"
                if is_needed and wire.must_be_exact():
                    return {"refusal": cause}
                _log.warning("The loss of %s may differ from one process's: %s.", self._name(), cause)
                return dataclasses.asdict(Plan(sums_loss=is_needed))

        decided = wire.agree(self._strategy, decide)
        if "refusal" in decided:
            advice = "Compute it in a Keras Loss or Metric, which sees the whole batch, or use one worker"
            raise self._refusal(f"{decided['refusal']}. {advice}")
        return Plan(**decided)

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(
            f"Several workers cannot give one process's result for {self._name()}: {reason}. To let each "
            f"worker use its own rows, give the backend env={{'{wire.EXACT_VARIABLE}': '0'}}."
        )

    def _name(self) -> str:
        return f"{type(self._model).__name__}.{getattr(self._step, '__name__', 'step')}"

    def _run(self, plan: Plan, batch: Any, all_rows: list[Any], shares: list[Share] | None = None) -> Any:
        """`all_rows` is empty unless the whole batch was at hand to count."""
        together = {"synchronized": True, "fused": False, "_support_zero_size_input": lambda: False}
        with self._batch_norms(**(together if wire.must_be_exact() else {})):
            logs = self._on_replicas(lambda data: Share(data, plan, *all_rows), batch, [] if shares is None else shares)
        if self._counter is not None:
            self._counter.assign_add(1)
        return self._strategy.experimental_local_results(logs)[0]

    def _on_replicas(self, make_share: Callable[[Any], Share], batch: Any, shares: list[Share]) -> Any:
        def on_replica(data: Any) -> Any:
            data = tf.nest.map_structure(
                lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, data
            )
            shares.append(share := make_share(data))
            step = tf.autograph.experimental.do_not_convert(self._step)
            if self._autograph and not tf.executing_eagerly():
                step = autograph.converted(self._step)
            with share.active():
                logs = step(data)
                if not isinstance(logs, dict):
                    return logs
                return {
                    name: share.combine(f"logged value {name!r}", value) if _is_scalar(value) else value
                    for name, value in logs.items()
                }

        try:
            return self._strategy.run(on_replica, args=(batch,))
        finally:
            Share.stepping = None

    @contextlib.contextmanager
    def _batch_norms(self, **settings: object) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self._model._flatten_layers():
                for name, value in settings.items() if isinstance(layer, _BATCH_NORMS) else ():
                    if hasattr(layer, name):
                        stack.enter_context(patched(layer, name, value))
            yield


def _is_scalar(value: Any) -> bool:
    return (
        isinstance(value, tf.Tensor) and value.shape.rank == 0 and (value.dtype.is_floating or value.dtype.is_integer)
    )
