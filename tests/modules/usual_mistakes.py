"""A small regression. `custom_config` chooses its Keras, and the mistake that it makes."""

import importlib
import json
import os
import types

import keras_tuner
import numpy as np
import tensorflow as tf
from witness import first_time, note

X = np.random.default_rng(0).normal(size=(32, 2)).astype("float32")
Y = X @ np.array([[1.0], [-1.0]], "float32")


def build(K, rate=0.1, metrics=("mae",)):
    model = K.Sequential([K.Input((2,)), K.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(K.optimizers.SGD(rate), "mse", metrics=list(metrics))
    return model


def rows(is_endless):
    dataset = tf.data.Dataset.from_tensor_slices((X, Y))
    return (dataset.repeat() if is_endless else dataset).filter(lambda x, y: x[0] < 9).batch(8)


def tuner_fn(fn_args):
    config = fn_args.custom_config
    K = importlib.import_module(config.get("keras", "keras"))

    def hypermodel(hp):
        note(config, "built")
        rate = hp.Choice("rate", [0.1, 0.2, 0.3])
        return build(K, rate, () if rate == config.get("lacks_mae_at") else ("mae",))

    tuner = keras_tuner.GridSearch(hypermodel, keras_tuner.Objective(config.get("objective", "val_loss"), "min"))
    data = {"x": rows(False), "validation_data": rows(config.get("endless")), "epochs": 2, "verbose": 0}
    return types.SimpleNamespace(tuner=tuner, fit_kwargs={**data, **config.get("fit", {})})


def run_fn(fn_args):
    """Validation is best halfway to the training optimum, so later epochs are worse."""
    config = fn_args.custom_config
    K = importlib.import_module(config.get("keras", "keras"))
    model, best = build(K, config.get("rate", 0.04)), os.path.join(config["notes"], "best.weights.h5")

    def on_epoch_begin(epoch, logs):
        if epoch == config.get("dies_in") and first_time(config, "died"):
            os.kill(os.getpid(), 9)
        if epoch == config.get("nan_in"):
            model.set_weights([np.full_like(each, np.nan) for each in model.get_weights()])

    callbacks = {
        "stop": [K.callbacks.EarlyStopping(patience=3, restore_best_weights=True)],
        "load": [K.callbacks.ModelCheckpoint(best, save_best_only=True, save_weights_only=True)],
    }.get(config.get("best"), [])
    callbacks.append(K.callbacks.LambdaCallback(on_epoch_begin=on_epoch_begin))
    validation = (X, Y / 2)
    model.fit(rows(config.get("endless")), validation_data=validation, epochs=7, callbacks=callbacks, verbose=0)
    if config.get("best") == "load":
        model.load_weights(best)
    if config.get("spoils_weights"):
        model.set_weights([np.full_like(each, np.nan) for each in model.get_weights()])
    os.makedirs(fn_args.serving_model_dir)
    with open(os.path.join(fn_args.serving_model_dir, "result.json"), "w") as file:
        json.dump({"val_loss": float(np.mean((model(X).numpy() - Y / 2) ** 2))}, file)
