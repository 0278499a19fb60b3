"""Every change that the patch sets `data_parallel` and `data_parallel_keras` make."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import keras
import tensorflow as tf
import tf_keras

from tfx_flock import cluster
from tfx_flock.cluster import NCCL_VARIABLE, REDUCTION_VARIABLE
from tfx_flock.compat.names import DataParallel, DataParallelKeras3, Tracing
from tfx_flock.compat.patching import Patch, together, wrapping
from tfx_flock.compat.table import Patches
from tfx_flock.errors import ConfigError
from tfx_flock.frameworks.tensorflow.data_parallel import agreement, batches, losses, metrics, models, throughput
from tfx_flock.frameworks.tensorflow.data_parallel.replica_step import ReplicaStep, in_step

_STRATEGY = tf.distribute.MultiWorkerMirroredStrategy
_TRAINING_CALLS = ("fit", "evaluate", "train_on_batch", "test_on_batch")


def in_tensorflow(patches: Patches) -> Patch:
    """TensorFlow's and tf_keras's. It also refuses what Keras 3 cannot do, which needs only public names."""
    checked = _TRAINING_CALLS if keras.backend.backend() == "tensorflow" else ()
    return together(
        throughput.METER.speaking(patches.say if cluster.current().is_chief else lambda _text: None),
        wrapping(_STRATEGY, "__init__", _with_nccl),
        Tracing.shuffle.wrapping(batches.shuffle_arrays_alike),
        *(wrapping(library.Model, "fit", agreement.before_fit) for library in (keras, tf_keras)),
        wrapping(_STRATEGY, "experimental_distribute_dataset", batches.distribute),
        wrapping(_STRATEGY, "distribute_datasets_from_function", batches.distribute_from_function),
        wrapping(_STRATEGY, "num_replicas_in_sync", losses.visible_replicas),
        wrapping(tf.GradientTape, "gradient", in_step(losses.gradient)),
        wrapping(tf.distribute.ReplicaContext, "all_reduce", in_step(losses.all_reduce)),
        wrapping(tf_keras.Model, "make_train_function", functools.partial(models.make_tf_keras_function, "train")),
        wrapping(tf_keras.Model, "make_test_function", functools.partial(models.make_tf_keras_function, "test")),
        wrapping(tf_keras.losses.Loss, "__call__", in_step(losses.call_loss)),
        wrapping(tf_keras.layers.Layer, "add_loss", in_step(losses.add_loss)),
        wrapping(tf_keras.optimizers.Optimizer, "aggregate_gradients", losses.aggregate),
        DataParallel.aggregate.wrapping(losses.aggregate),
        DataParallel.reduction.wrapping(losses.get_reduction),
        DataParallel.compiled_loss.wrapping(in_step(losses.call_compiled_loss)),
        DataParallel.reduce.wrapping(in_step(losses.reduce_weighted_loss)),
        DataParallel.apply_mask.wrapping(in_step(losses.apply_valid_mask)),
        DataParallel.read.wrapping(metrics.read_value),
        DataParallel.to_tensor.wrapping(metrics.read_total),
        DataParallel.track.wrapping(in_step(metrics.track_in_tf_keras)),
        wrapping(tf_keras.Model, "get_metrics_result", in_step(metrics.results)),
        metrics.in_each_class(tf_keras.metrics.Metric, "__new__"),
        *(wrapping(keras.Model, name, functools.partial(models.refuse_or_call, patches)) for name in checked),
    )


def in_keras(_patches: Patches) -> Patch:
    names = DataParallelKeras3
    return together(
        names.batch_count.wrapping(models.most_batches),
        names.build.wrapping(models.build_from_spec),
        names.make_function.wrapping(models.make_keras_function),
        wrapping(keras.Model, "predict", models.predict_locally),
        wrapping(keras.Model, "predict_on_batch", models.predict_locally),
        wrapping(keras.losses.Loss, "__call__", in_step(losses.call_loss)),
        wrapping(keras.layers.Layer, "add_loss", in_step(losses.add_loss)),
        wrapping(keras.random.SeedGenerator, "next", in_step(_own_seed)),
        names.reduce.wrapping(in_step(losses.reduce_values)),
        names.apply_mask.wrapping(in_step(losses.apply_mask)),
        names.scale.wrapping(losses.scale),
        names.unscale.wrapping(in_step(losses.unscale)),
        names.aggregate.wrapping(losses.aggregate),
        wrapping(keras.metrics.Mean, "update_state", in_step(functools.partial(metrics.track, is_summed=False))),
        wrapping(keras.metrics.Sum, "update_state", in_step(functools.partial(metrics.track, is_summed=True))),
        wrapping(keras.Model, "get_metrics_result", in_step(metrics.results)),
        metrics.in_each_class(keras.metrics.Metric, "__init__"),
    )


def _own_seed(step: ReplicaStep, original: Callable[..., tf.Tensor], *args: object, **kwargs: object) -> tf.Tensor:
    """Keras 3 keeps its seeds in variables, so all replicas would drop out the same units."""
    seed = tf.convert_to_tensor(original(*args, **kwargs))
    return tf.bitwise.bitwise_xor(seed, tf.constant([step.replica << 16, 0], seed.dtype))


def _with_nccl(
    original: Callable[..., None],
    strategy: tf.distribute.Strategy,
    cluster_resolver: tf.distribute.cluster_resolver.ClusterResolver | None = None,
    communication_options: tf.distribute.experimental.CommunicationOptions | None = None,
) -> None:
    """TensorFlow sends gradients round a ring of gRPC calls, even between GPUs, unless it is asked for NCCL."""
    kinds = tf.distribute.experimental.CommunicationImplementation
    options = communication_options or tf.distribute.experimental.CommunicationOptions()
    if os.environ.get(NCCL_VARIABLE) == "1":
        if options.implementation == kinds.RING and os.environ.get(REDUCTION_VARIABLE):
            raise ConfigError(
                "The strategy asks for RING, which would leave the Reduction Server idle. Drop one of them."
            )
        if options.implementation == kinds.AUTO:
            options = options.merge(tf.distribute.experimental.CommunicationOptions(implementation=kinds.NCCL))
    original(strategy, cluster_resolver, options)
