"""The TensorBoard callback with histograms and embeddings, on two logical devices a worker."""

import importlib
import os

import numpy as np
import tensorflow as tf
from witness import note

import tfx_flock


def run_fn(fn_args):
    config = fn_args.custom_config
    keras = importlib.import_module(config["keras"])
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tfx_flock.training.strategy()
    with strategy.scope():
        layers = [keras.layers.Embedding(5, 2), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
        model.compile("sgd", "mse")
    tokens = np.arange(48, dtype="int32").reshape(16, 3) % 5
    data = tf.data.Dataset.from_tensor_slices((tokens, np.ones((16, 1), "float32"))).batch(8)
    logs = os.environ.get("AIP_TENSORBOARD_LOG_DIR", fn_args.model_run_dir)
    board = keras.callbacks.TensorBoard(logs, histogram_freq=1, embeddings_freq=1)
    history = model.fit(data, validation_data=data, epochs=2, callbacks=[board], verbose=2)
    note(
        config,
        "trained",
        strategy=type(strategy).__name__,
        replicas=strategy.num_replicas_in_sync,
        history=history.history,
    )
    (model.export if config["keras"] == "keras" else model.save)(fn_args.serving_model_dir)
