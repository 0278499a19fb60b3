"""Makes Keras 3's `fit` and `evaluate` work under MultiWorkerMirroredStrategy, and give exact results.

Upstream fails twice on `PerReplica` values. Past those, it averages each replica's mean loss, which is
wrong when replicas hold different numbers of rows, and it clips each replica's gradients alone. Other
strategies keep upstream's behaviour. tests/e2e/test_keras3.py compares the results with one process's.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfx_flock.errors import ConfigError

SUPPORTED = ((3, 12), (3, 16))
_MEANS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")
# `rows` is set while a replica's step is traced or run. Each replica has a thread of its own.
_step = threading.local()


@functools.cache
def install() -> None:
    if keras.backend.backend() != "tensorflow":
        return
    _wrap(keras.Model, "fit", _checked)
    _wrap(keras.Model, "evaluate", _checked)
    if not _is_supported():
        return
    from keras.src.losses import loss
    from keras.src.optimizers import base_optimizer
    from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter
    from tensorflow.python.distribute.input_lib import DistributedDatasetsFromFunction

    own_batches = TFDatasetAdapter.num_batches.fget
    TFDatasetAdapter.num_batches = property(
        lambda adapter: (
            _most_batches(adapter._dataset._strategy, own_batches(adapter))
            if isinstance(adapter._dataset, DistributedDatasetsFromFunction)
            else own_batches(adapter)
        )
    )
    _wrap(keras.Model, "_maybe_symbolic_build", _build_from_local_batch)
    _wrap(keras.Model, "_make_function", _make_function)
    _wrap(keras.Model, "predict", _predict_locally)
    for owner, name, replacement in (
        (loss, "reduce_values", _reduce_values),
        (loss, "apply_mask", _apply_mask),
        (loss, "scale_loss_for_distribution", _share_of_batch),
        (loss, "unscale_loss_for_distribution", lambda original, value: _total(tf.stop_gradient(value))),
        (base_optimizer.BaseOptimizer, "_clip_gradients", _clip_gradients),
    ):
        _wrap(owner, name, functools.partial(_only_in_step, replacement))


def _is_supported() -> bool:
    return SUPPORTED[0] <= tuple(int(part) for part in keras.__version__.split(".")[:2]) <= SUPPORTED[1]


def _wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _only_in_step(replacement: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if getattr(_step, "rows", None) is None:
        return original(*args, **kwargs)
    return replacement(original, *args, **kwargs)


def _is_multi_worker(model: Any) -> bool:
    return _spans_workers(model.distribute_strategy)


def _spans_workers(strategy: Any) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) and strategy.extended._in_multi_worker_mode()


def _checked(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if refusal := _refusal(model):
        raise ConfigError(f"Keras 3 cannot give the right result here: {refusal}.")
    return original(model, *args, **kwargs)


def _refusal(model: Any) -> str | None:
    if isinstance(model.distribute_strategy, tf.distribute.ParameterServerStrategy):
        return "`fit` does not run under ParameterServerStrategy. Use tf_keras or a custom loop, or drop the servers"
    if not _is_multi_worker(model):
        return None
    if not _is_supported():
        low, high = (".".join(map(str, version)) for version in SUPPORTED)
        return (
            f"several workers need Keras {low} to {high}, and this is {keras.__version__}. Install one, or use tf_keras"
        )
    if model.jit_compile:
        return "XLA cannot compile a step that spans workers. Compile with jit_compile=False"
    if getattr(model.optimizer, "gradient_accumulation_steps", None):
        return "gradient_accumulation_steps does not work across workers. Use a larger batch instead"
    if any(layer.activity_regularizer for layer in model._flatten_layers()):
        return "an activity_regularizer is scaled wrongly across workers. Call add_loss with a mean over the batch"
    return None


def _most_batches(strategy: Any, own: int | None) -> int | None:
    """Workers that make their own datasets must take the same number of steps, or they wait for each other."""
    if not _spans_workers(strategy):
        return own
    counts = strategy.gather(strategy.run(lambda: tf.constant([-1 if own is None else own], tf.int64)), axis=0).numpy()
    return None if counts.min() < 0 else int(counts.max())


def _build_from_local_batch(original: Any, model: Any, iterator: Any = None, data_batch: Any = None) -> Any:
    if iterator is None or not _is_multi_worker(model):
        return original(model, iterator=iterator, data_batch=data_batch)
    for *_, batches in iterator:
        return original(model, data_batch=model.distribute_strategy.experimental_local_results(next(batches))[0])
    return None


def _make_function(original: Any, model: Any, step: Callable[[Any], Any]) -> Any:
    if not _is_multi_worker(model):
        return original(model, step)
    strategy = model.distribute_strategy
    needs_rows = step == model.train_step and any(
        isinstance(layer, keras.layers.BatchNormalization) and layer.trainable and not layer.synchronized
        for layer in model._flatten_layers()
    )

    def on_replica(data: Any) -> Any:
        rows = tf.shape(next(leaf for leaf in tf.nest.flatten(data) if leaf is not None))[0]
        if needs_rows:
            advice = "A worker got no rows of a batch, which ruins BatchNormalization. Batch with drop_remainder=True."
            tf.debugging.assert_positive(rows, advice)
        _step.rows = rows
        try:
            return model._autoconvert_optionals(step)(data)
        finally:
            _step.rows = None

    def on_batch(data: Any) -> Any:
        # These logs only feed progress bars. Each epoch's are summed over workers from the metrics themselves.
        return strategy.experimental_local_results(strategy.run(on_replica, args=(data,)))[0]

    # Two graphs: in one, the ops that need no data, such as counting a step, would run even when none is left.
    # TensorFlow would reuse a fetch from endless data for data that ends, where workers must agree on when.
    traced_next = {ends: tf.function(lambda batches: next(batches), autograph=False) for ends in (False, True)}
    traced_steps: list[tuple[Any, Any]] = []

    def traced_step(spec: Any) -> Any:
        """Traced on the dataset's shapes, not a batch's: a worker that retraced alone would wait forever."""
        for known, traced in traced_steps:
            if known == spec:
                return traced
        traced_steps.append((spec, tf.function(on_batch, input_signature=[spec], autograph=False)))
        return traced_steps[-1][1]

    def function(batches: Any) -> Any:
        logs = None
        fetch, run = next, on_batch
        if isinstance(batches, tf.distribute.DistributedIterator) and not model.run_eagerly:
            fetch, run = traced_next[bool(batches._enable_get_next_as_optional)], traced_step(batches.element_spec)
        for _ in range(model.steps_per_execution):
            try:
                logs = run(fetch(batches))
            except (tf.errors.OutOfRangeError, StopIteration):
                if logs is None:
                    raise StopIteration from None
                break
        return logs

    return function


def _predict_locally(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Each worker holds the whole model, so each can predict every row without its peers."""
    if not _is_multi_worker(model):
        return original(model, *args, **kwargs)
    if tf.distribute.has_strategy():
        raise ConfigError("Keras 3 cannot `predict` inside a multi-worker scope. Call it after the `with` block.")
    strategy, model._distribute_strategy = model._distribute_strategy, None
    try:
        return original(model, *args, **kwargs)
    finally:
        model._distribute_strategy = strategy


def _total(value: Any) -> Any:
    return tf.distribute.get_replica_context().all_reduce("SUM", value)


def _ratio(part: Any, whole: Any, dtype: Any) -> Any:
    return tf.cast(tf.math.divide_no_nan(tf.cast(part, tf.float32), _total(tf.cast(whole, tf.float32))), dtype)


def _reduce_values(original: Any, values: Any, sample_weight: Any = None, reduction: str = _MEANS[0]) -> Any:
    """This replica's part of the global batch's loss. The parts, and their gradients, are then summed."""
    if reduction not in _MEANS:
        return original(values, sample_weight, reduction)
    if values.shape.rank == 0:
        return _share_of_batch(None, values)
    by_weight = reduction == "mean_with_sample_weight" and sample_weight is not None
    return _ratio(tf.reduce_sum(values), tf.reduce_sum(sample_weight) if by_weight else tf.size(values), values.dtype)


def _apply_mask(original: Any, sample_weight: Any, mask: Any, dtype: Any, reduction: str) -> Any:
    weights = original(sample_weight, mask, dtype, "sum")
    if mask is None or reduction not in _MEANS[:2]:
        return weights
    positions = _total(tf.cast(tf.size(mask), tf.float32))
    return weights * _ratio(positions, tf.reduce_sum(tf.cast(mask, tf.float32)), dtype)


def _share_of_batch(_original: Any, value: Any) -> Any:
    """For a penalty on weights, or a mean over this replica's rows."""
    return tf.math.multiply_no_nan(value, _ratio(_step.rows, _step.rows, value.dtype))


def _clip_gradients(original: Any, optimizer: Any, gradients: list[Any]) -> Any:
    if not (optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue):
        return gradients
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    whole = [None if gradient is None else _total(tf.convert_to_tensor(gradient)) for gradient in gradients]
    return [None if gradient is None else gradient / replicas for gradient in original(optimizer, whole)]
