"""Chooses the `tf.distribute` strategy for this replica's layout."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

from tfx_flock import cluster

if TYPE_CHECKING:
    import tensorflow as tf


@functools.cache
def strategy() -> tf.distribute.Strategy:
    """Parameter-server, multi-worker, mirrored or one-device, as the cluster and the devices call for.

    Outside a Trainer, call it before any other TensorFlow op. Every call returns the same strategy.
    """
    import tensorflow as tf

    from tfx_flock.compat import multiworker

    view = cluster.current()
    if view.role != "evaluator" and view.size > 1:
        os.environ["TF_CONFIG"] = view.tf_config() or ""
        multiworker.install()
        if "ps" in view.addresses:
            return tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
        return tf.distribute.MultiWorkerMirroredStrategy()
    devices = [device.name for device in tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")]
    return tf.distribute.MirroredStrategy(devices) if len(devices) > 1 else tf.distribute.OneDeviceStrategy(devices[0])
