"""A search whose models get worse after their best epoch, and a Trainer that starts from the best of them."""

import importlib
import json
import os
import signal

import keras_tuner
import numpy as np
import tensorflow as tf
from tfx import v1 as tfx
from witness import first_time, note

import tfx_flock

X = np.linspace(-1, 1, 16, dtype="float32").reshape(8, 2)
Y = X.sum(axis=1, keepdims=True)
HELD_OUT = X, Y / 2


class Line(keras_tuner.HyperModel):
    def __init__(self, config):
        super().__init__()
        self.config, self.keras = config, importlib.import_module(config["keras"])

    def build(self, hp):
        keras = self.keras
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="zeros")])
        optimizer = keras.optimizers.SGD(hp.Choice("rate", [0.01, 0.1, 0.001, 0.03]), 0.1)
        model.compile(optimizer, "mse", metrics=["mae"], run_eagerly=not tf.distribute.has_strategy())
        return model

    def fit(self, hp, model, callbacks, **_):
        config, style = self.config, self.config.get("style")

        def on_epoch_end(epoch, logs):
            note(config, "epoch", rate=hp["rate"], step=epoch + 1, logs=logs)
            if (hp["rate"], epoch) == (0.1, 5) and config.get("dies") and first_time(config, "died"):
                os.kill(os.getpid(), signal.SIGKILL)

        if style == "own loop":
            losses = []
            model.fit(X, Y, verbose=0)  # A warm-up.
            for epoch in range(6):
                model.train_on_batch(X, Y)
                losses.append(loss_of(model))
                for callback in callbacks:
                    callback.set_model(model)
                    callback.on_epoch_end(epoch, {"val_loss": losses[-1]})
            return min(losses)
        options = {"epochs": 6, "callbacks": [self.keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)]}
        if style == "afterwards":
            model.fit(X, Y, validation_data=HELD_OUT, **options, verbose=0)
            return loss_of(model)
        return model.fit(X, Y, validation_data=HELD_OUT, **options, verbose=0)


def loss_of(model):
    return float(np.mean(np.square(np.asarray(model(HELD_OUT[0])) - HELD_OUT[1])))


def tuner_fn(fn_args):
    tuner = keras_tuner.GridSearch(Line(fn_args.custom_config), "val_loss", directory=fn_args.working_dir)
    return tfx.components.TunerFnResult(tuner, {})


def run_fn(fn_args):
    with tfx_flock.training.strategy().scope():
        model = tfx_flock.load_best_model(fn_args.tuner_results, Line(fn_args.custom_config))
    first = loss_of(model)
    model.fit(tf.data.Dataset.from_tensor_slices((X, Y)).batch(8), verbose=0)
    os.makedirs(fn_args.serving_model_dir, exist_ok=True)
    with open(os.path.join(fn_args.serving_model_dir, "result.json"), "w") as file:
        json.dump({"first": first, "last": loss_of(model)}, file)
