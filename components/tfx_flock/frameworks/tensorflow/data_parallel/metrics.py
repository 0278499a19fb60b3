"""Makes metrics give the whole batch's value inside a step.

Keras's own add up row by row, so each replica keeps a part and the parts are summed. Any other may be any function
of a batch, so each worker updates it with all the rows, and keeps all of its state.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from tfx_flock.compat.names import DataParallel, DataParallelKeras3, State, TfKeras
from tfx_flock.compat.patching import patched, wrapping
from tfx_flock.frameworks.tensorflow.data_parallel.losses import COMPARE_ROWS, Original, is_builtin
from tfx_flock.frameworks.tensorflow.data_parallel.replica_step import ReplicaStep, can_gather, in_step


@contextlib.contextmanager
def in_each_class(base: type[keras.Metric], constructor: str) -> Iterator[None]:
    """Patches each class of metric before its first instance is made, which may bind its own copies of the methods."""
    seen: set[type] = set()

    def construct(original: Callable[..., object], made: object, *args: object, **kwargs: object) -> object:
        kind: type[keras.Metric] = made if isinstance(made, type) else type(made)
        if kind not in seen:
            seen.add(kind)
            if base is keras.Metric:
                undo.enter_context(wrapping(kind, "result", in_step(_result)))
            elif not is_builtin(kind.update_state):
                undo.enter_context(wrapping(kind, "update_state", _converted))
            undo.enter_context(wrapping(kind, "update_state", _update))
        return original(made, *args, **kwargs)

    with contextlib.ExitStack() as undo, wrapping(base, constructor, construct):
        yield


def track(
    step: ReplicaStep,
    original: Original,
    metric: keras.Metric,
    values: tf.Tensor,
    sample_weight: tf.Tensor = None,
    *,
    is_summed: bool,
) -> tf.Tensor:
    if not tf.is_tensor(values) and tf.nest.is_nested(values):
        return original(metric, values, sample_weight)
    values = values if tf.is_tensor(values) else tf.convert_to_tensor(values)
    if values.shape.rank == 0:
        values = step.combine(f"value tracked by the metric {metric.name!r}", values)
        if is_summed and not (tf.is_tensor(sample_weight) and step.is_local(sample_weight)):
            values = tf.cast(values, metric.dtype) / step.replicas  # Every replica adds it.
    return original(metric, values, sample_weight)


def track_in_tf_keras(
    step: ReplicaStep, original: Original, metric: keras.Metric, values: tf.Tensor, sample_weight: tf.Tensor = None
) -> tf.Tensor:
    return track(step, original, metric, values, sample_weight, is_summed=metric.reduction.value == "sum")


def _update(original: Original, metric: keras.Metric, *args: object, **kwargs: object) -> tf.Tensor:
    step = ReplicaStep.in_thread()
    if step and step.is_on_whole_batch:
        return _update_whole(step, original, metric, *args, **kwargs)  # From inside another metric.
    if step is None or ReplicaStep.current() is None:
        return original(metric, *args, **kwargs)
    step.check_rows(f"metric {metric.name!r}", (args, kwargs))
    function = (DataParallelKeras3 if isinstance(metric, keras.Metric) else DataParallel).metric_function.of(
        metric, original
    )
    is_by_row = is_builtin(original) and is_builtin(function) and getattr(function, "__name__", "") not in COMPARE_ROWS
    if (is_by_row and all(map(_is_summed, _own_variables(metric)))) or not can_gather((args, kwargs)):
        return original(metric, *args, **kwargs)
    return step.on_whole_batch(functools.partial(_update_whole, step, original, metric), (args, kwargs))


def _update_whole(
    step: ReplicaStep, original: Original, metric: keras.Metric, *args: object, **kwargs: object
) -> tf.Tensor:
    if _keep_whole(metric):
        with tf.init_scope():
            metric.reset_state()  # A reset until now has given each replica a part of the first value.
    # One that was made outside the scope is shared by this worker's replicas.
    is_shared = any(not isinstance(variable, tf.distribute.DistributedValues) for variable in _own_variables(metric))
    update = original(metric, *args, **kwargs) if step.is_first_here or not is_shared else None
    _keep_whole(metric)  # It may have made variables.
    return update


def _keep_whole(metric: keras.Metric) -> bool:
    """Returns whether it was kept in parts until now."""
    parts = list(filter(_is_summed, _own_variables(metric)))
    for holder in (*parts, *filter(None, map(DataParallel.policy.of, parts))):
        DataParallel.aggregation.set_on(holder, tf.VariableAggregation.ONLY_FIRST_REPLICA)
    return bool(parts)


def _own_variables(metric: keras.Metric) -> list[tf.Variable]:
    if isinstance(metric, keras.metrics.Metric):
        return [variable.value for variable in DataParallelKeras3.metric_variables.of(metric)]
    weights = (*TfKeras.trainable.of(metric), *TfKeras.non_trainable.of(metric))
    return [State.uncast.of(weight) if isinstance(weight, State.autocast.get()) else weight for weight in weights]


def _is_summed(variable: tf.Variable) -> bool:
    return isinstance(variable, tf.distribute.DistributedValues) and variable.aggregation == tf.VariableAggregation.SUM


def _converted(original: Original, *args: object, **kwargs: object) -> tf.Tensor:
    """tf_keras would apply AutoGraph to the user's method, which our wrapper now hides."""
    return DataParallel.convert.get()(original, DataParallel.conversion.get()())(*args, **kwargs)


def results(step: ReplicaStep, original: Original, model: keras.Model) -> object:
    """One message for all of a model's metrics. Upstream sends one for each variable, and waits for each."""
    if step.totals:
        return original(model)
    variables = [v for metric in model.metrics for v in _own_variables(metric) if _is_summed(v) and v.dtype.is_floating]
    totals = step.all_reduce([variable.read_value() for variable in variables])
    with patched(step, "totals", dict(zip(map(id, variables), totals, strict=True))):
        return original(model)


def read_total(original: Original, variable: tf.Variable, *args: object, **kwargs: object) -> tf.Tensor:
    """tf_keras may work a result out in the thread that started the replicas."""
    is_whole = DataParallel.reads_totals.get()() or tf.distribute.in_cross_replica_context()
    step = ReplicaStep.in_thread() or ReplicaStep.running
    if is_whole and step and id(variable) in step.totals:
        return step.totals[id(variable)]
    return original(variable, *args, **kwargs)


def _result(step: ReplicaStep, original: Original, metric: keras.Metric) -> tf.Tensor:
    """Over all replicas, as tf_keras's is."""
    variables = [variable for variable in metric.variables if _is_summed(variable.value)]
    totals = [step.totals.get(id(variable.value)) for variable in variables]
    if any(total is None for total in totals):
        totals = step.all_reduce([tf.convert_to_tensor(variable.value) for variable in variables])
    with step.as_one_replica(suspended=True), keras.StatelessScope(list(zip(variables, totals, strict=True))):
        return tf.nest.map_structure(tf.convert_to_tensor, original(metric))


def read_value(original: Original, variable: tf.Variable) -> tf.Tensor:
    """Upstream refuses this in a metric's `result`, where tf_keras calls it under mixed precision."""
    if DataParallel.reads_totals.get()():
        return tf.convert_to_tensor(variable)
    return original(variable)
