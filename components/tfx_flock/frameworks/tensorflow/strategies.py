"""Chooses the `tf.distribute` strategy for this replica's layout."""

from __future__ import annotations

import functools
import logging
import os
from typing import TYPE_CHECKING

from tfx_flock import cluster
from tfx_flock.compat import table
from tfx_flock.frameworks.tensorflow import data_parallel

if TYPE_CHECKING:
    import tensorflow as tf


@functools.cache
def strategy() -> tf.distribute.Strategy:
    """Parameter-server, multi-worker, mirrored or one-device, as the cluster and the devices call for.

    Outside a Trainer, call it before any other TensorFlow op. Every call returns the same strategy.
    """
    import tensorflow as tf

    view = cluster.current()
    if view.role != "evaluator" and view.size > 1:
        os.environ["TF_CONFIG"] = view.tf_config() or ""
        if not table.installed[table.DATA_PARALLEL.name]:  # Outside a job, it stays for the rest of the process.
            data_parallel.install(table.Patches(logging.getLogger(__name__).warning))
        if "ps" in view.addresses:
            return tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
        return tf.distribute.MultiWorkerMirroredStrategy()
    devices = [device.name for device in tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")]
    return tf.distribute.MirroredStrategy(devices) if len(devices) > 1 else tf.distribute.OneDeviceStrategy(devices[0])


def for_trial(patches: table.Patches) -> tf.distribute.Strategy:
    """For the workers that train one trial together."""
    import tensorflow as tf

    data_parallel.install(patches)
    return tf.distribute.MultiWorkerMirroredStrategy()
