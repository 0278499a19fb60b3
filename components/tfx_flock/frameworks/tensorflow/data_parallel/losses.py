"""Stand-ins for the functions of Keras and TensorFlow that make losses and gradients, for the whole batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import keras
import tensorflow as tf

from tfx_flock.errors import ConfigError
from tfx_flock.frameworks.tensorflow.data_parallel.replica_step import ReplicaStep, can_gather

Original = Callable[..., tf.Tensor]
"""The function that a stand-in replaces."""

_MEANS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")
COMPARE_ROWS = ("dice", "tversky", "circle")
"""Keras's own losses that are not a function of each row alone."""


def is_builtin(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith(("keras.", "tf_keras."))


def visible_replicas(original: Callable[..., int], strategy: tf.distribute.Strategy) -> int:
    step = ReplicaStep.in_thread()
    return step.visible_replicas if step else original(strategy)


# Gradients


def gradient(
    step: ReplicaStep,
    original: Original,
    tape: tf.GradientTape,
    target: tf.Tensor,
    sources: object,
    output_gradients: object = None,
    *args: object,
    **kwargs: object,
) -> object:
    def differentiate(weights: object) -> object:
        return original(tape, target, sources, weights, *args, **kwargs)

    are_variables = [hasattr(source, "assign") for source in tf.nest.flatten(sources)]
    if output_gradients is None and all(are_variables):
        return step.gradients(differentiate, target, sources)
    if output_gradients is None and not any(are_variables) and tf.is_tensor(target) and target.shape.rank == 0:
        return step.input_gradients(differentiate, target, sources)
    return differentiate(output_gradients)  # Such as each row's output, for a gradient penalty.


def all_reduce(
    step: ReplicaStep,
    original: Original,
    context: tf.distribute.ReplicaContext,
    reduce_op: object,
    value: object,
    options: object = None,
) -> object:
    """A step that sums its own gradients finds that done."""
    leaves = tf.nest.flatten(value)
    pending = [number for number, leaf in enumerate(leaves) if not step.is_summed(leaf)]
    sums = original(context, reduce_op, [leaves[number] for number in pending], options) if pending else []
    for number, total in zip(pending, sums, strict=True):
        leaves[number] = total
    return tf.nest.pack_sequence_as(value, leaves)


def aggregate(
    original: Original, optimizer: keras.Optimizer, grads_and_vars: Iterable[tuple[tf.Tensor, tf.Variable]]
) -> object:
    if ReplicaStep.running is None:
        return original(optimizer, grads_and_vars)
    if not ReplicaStep.running.summed_gradients:
        raise ConfigError(
            "Several workers cannot give one process's result here: the optimizer got gradients that no "
            "tf.GradientTape made in train_step itself. Call tape.gradient there, outside any nested tf.function."
        )
    return list(grads_and_vars)


# Losses


def call_loss(step: ReplicaStep, original: Original, loss: keras.Loss, *args: object, **kwargs: object) -> tf.Tensor:
    if loss.reduction in (None, "none"):
        return original(loss, *args, **kwargs)
    function = getattr(loss, "fn", loss.call)
    is_by_row = is_builtin(loss.call) and is_builtin(function) and function.__name__ not in COMPARE_ROWS
    step.check_rows(f"loss {loss.name or type(loss).__name__!r}", (args, kwargs))

    def compute() -> tf.Tensor:
        if not step.is_local((args, kwargs)) or not (is_by_row or can_gather((args, kwargs))):
            with step.as_one_replica(suspended=True):
                return original(loss, *args, **kwargs)
        if is_by_row:
            return step.settled(original(loss, *args, **kwargs))
        return step.settled(step.on_whole_batch(functools.partial(original, loss), (args, kwargs)))

    return step.as_written(compute)


def call_compiled_loss(step: ReplicaStep, original: Original, *args: object, **kwargs: object) -> tf.Tensor:
    return step.as_written(lambda: original(*args, **kwargs))


def get_reduction(original: Callable[..., str], loss: keras.Loss) -> str:
    """tf_keras refuses a mean under a strategy, as it would be one replica's."""
    if ReplicaStep.in_thread() is None and not tf.distribute.in_cross_replica_context():
        return original(loss)
    return _MEANS[0] if loss.reduction == "auto" else str(loss.reduction)


def scale(original: Original, loss: tf.Tensor) -> tf.Tensor:
    """In a scope but outside any step, as in a callback, a worker has all the rows."""
    return loss if tf.distribute.in_cross_replica_context() else original(loss)


def _mean(step: ReplicaStep, values: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    wide = tf.float64 if values.dtype == tf.float64 else tf.float32
    whole = step.total(tf.stack([tf.reduce_sum(tf.cast(values, wide)), tf.cast(count, wide)]))
    return tf.cast(tf.math.divide_no_nan(whole[0], whole[1]), values.dtype)


def _positions_per_valid(step: ReplicaStep, mask: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    whole = step.total(tf.stack([tf.cast(tf.size(mask), tf.float32), tf.reduce_sum(tf.cast(mask, tf.float32))]))
    return tf.cast(tf.math.divide_no_nan(whole[0], whole[1]), dtype)


def reduce_values(
    step: ReplicaStep,
    original: Original,
    values: tf.Tensor,
    sample_weight: tf.Tensor = None,
    reduction: str = _MEANS[0],
) -> tf.Tensor:
    if reduction == "sum":
        return step.total(tf.reduce_sum(values))
    if reduction not in _MEANS:
        return original(values, sample_weight, reduction)
    by_weight = reduction == "mean_with_sample_weight" and sample_weight is not None
    if by_weight and sample_weight.shape.rank == 0:
        return tf.math.divide_no_nan(step.total(tf.reduce_sum(values)), sample_weight)
    return _mean(step, values, tf.reduce_sum(sample_weight) if by_weight else tf.size(values))


def reduce_weighted_loss(
    step: ReplicaStep, original: Original, values: tf.Tensor, reduction: str = _MEANS[0]
) -> tf.Tensor:
    return reduce_values(step, lambda *_: original(values, reduction), values, None, reduction)


def apply_mask(
    step: ReplicaStep, original: Original, sample_weight: tf.Tensor, mask: tf.Tensor, dtype: tf.DType, reduction: str
) -> tf.Tensor:
    weights = original(sample_weight, mask, dtype, "sum")
    return (
        weights * _positions_per_valid(step, mask, dtype) if mask is not None and reduction in _MEANS[:2] else weights
    )


def apply_valid_mask(
    step: ReplicaStep, original: Original, losses: tf.Tensor, sample_weight: tf.Tensor, mask: tf.Tensor, reduction: str
) -> tf.Tensor:
    return apply_mask(
        step, lambda *_: original(losses, sample_weight, mask, "sum"), sample_weight, mask, losses.dtype, reduction
    )


def unscale(step: ReplicaStep, _original: Original, loss: tf.Tensor) -> tf.Tensor:
    return step.combine("loss", loss, is_sum=step.visible_replicas > 1) if loss.shape.rank == 0 else loss


def add_loss(step: ReplicaStep, original: Original, layer: keras.Layer, *args: object, **kwargs: object) -> tf.Tensor:
    def combine(loss: tf.Tensor) -> tf.Tensor:
        if not isinstance(loss, tf.Tensor):
            return loss
        loss = tf.reduce_sum(loss) if isinstance(layer, keras.layers.Layer) else loss  # As Keras 3 does later.
        return step.combine("added loss", loss) if loss.shape.rank == 0 else loss

    args, kwargs = tf.nest.map_structure(combine, (args, kwargs))
    return original(layer, *args, **kwargs)
