"""Searches over a tiny real model, with either Keras."""

import importlib
import os
import signal

import keras_tuner
import numpy as np
import tensorflow as tf
from tfx import v1 as tfx
from witness import first_time, note

X = np.linspace(-1, 1, 32, dtype="float32").reshape(16, 2)
Y = X @ np.array([[2.0], [-1.0]], "float32")


def tuner_fn(fn_args):
    config = fn_args.custom_config
    keras = importlib.import_module(config["keras"])
    note(config, "built", tf_keras=tf.keras.Model.__module__)
    # Tracing would take most of the time. tests/parity runs traced trials beside the stock Tuner's.
    running, is_eager = {}, "TF_CONFIG" not in os.environ

    def build(hp):
        running["values"] = hp.values
        kind = hp.Choice("kind", ["plain", "scaled"])
        with hp.conditional_scope("kind", ["scaled"]):
            scale = hp.Int("scale", 1, 3) or 1
        hp.Boolean("flag")
        hp.Fixed("big", 2**53 + 1)
        rate = hp.Float("rate", 0.01, 0.2, sampling="log")
        start = keras.initializers.Constant(0.1 * scale * (kind == "scaled"))
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer=start)])
        model.compile(
            optimizer=keras.optimizers.SGD(rate, momentum=0.5), loss="mse", metrics=["mae"], run_eagerly=is_eager
        )
        return model

    class Watch(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == config.get("die_at_epoch") and first_time(config, "died"):
                os.kill(os.getpid(), signal.SIGKILL)
            self.before = self.model.get_weights()[0].ravel().tolist()

        def on_epoch_end(self, epoch, logs=None):
            after = self.model.get_weights()[0].ravel().tolist()
            replicas = self.model.distribute_strategy.num_replicas_in_sync
            note(
                config,
                "epoch",
                epoch=epoch,
                before=self.before,
                after=after,
                values=running["values"],
                replicas=replicas,
            )

    options = {"objective": config.get("objective", "val_loss"), "seed": 3, **config.get("options", {})}
    if config.get("own_optimizer"):
        options["optimizer"] = keras.optimizers.Adam(0.1)
    tuner = getattr(keras_tuner, config["tuner"])(build, directory=fn_args.working_dir, **options)
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    fit = {
        "x": data,
        "validation_data": data,
        "epochs": config.get("epochs", 1),
        "callbacks": [Watch()],
        "verbose": 0,
    }
    if config.get("tensorboard"):
        fit["callbacks"].append(keras.callbacks.TensorBoard(config["tensorboard"]))
    return tfx.components.TunerFnResult(tuner, fit)
