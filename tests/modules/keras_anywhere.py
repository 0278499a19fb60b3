"""Keras 3 on whichever backend runs it."""

import os
import types

import keras
import keras_tuner
import numpy as np
import tensorflow as tf

from tests.modules import outside
from tfx_flock import training

X = np.random.RandomState(0).normal(size=(640, 3)).astype("float32")
Y = X @ np.array([[1.0], [2.0], [3.0]], "float32")


def build(hp, dropout=0.1):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(8), layers.BatchNormalization(), layers.Dropout(dropout), layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(hp.Choice("rate", [0.02, 0.01, 1e-5, 1e-6])), "mse", metrics=["mae"])
    return model


def tuner_fn(fn_args):
    tuner = keras_tuner.GridSearch(build, "val_loss", max_trials=4, directory=fn_args.working_dir)
    sizes = fn_args.custom_config["sizes"]
    return types.SimpleNamespace(
        tuner=tuner, fit_kwargs={"x": X, "y": Y, "validation_data": (X[:64], Y[:64]), "verbose": 0, **sizes}
    )


def run_fn(fn_args):
    config = fn_args.custom_config
    os.environ.update(config.get("environment", {}))
    data = {"x": X[:96], "y": Y[:96]}
    if config.get("distributes"):
        keras.distribution.initialize()
        keras.distribution.set_distribution(keras.distribution.DataParallel())
    if config.get("one_batch"):
        data = {"x": tf.data.Dataset.from_tensor_slices((X[:32], Y[:32])).batch(32)}
    model = build(keras_tuner.HyperParameters(), config.get("dropout", 0.1))
    if config.get("own_loop"):
        train_by_hand(config, model)
        outside.save_result(fn_args, weights=model.get_weights()[0].tolist())
        return
    witness = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: (outside.note(config, "epoch", epoch=epoch), outside.strike(config, epoch))
    )
    history = model.fit(**data, epochs=5, verbose=0, callbacks=[witness])
    outside.save_result(fn_args, history=history.history, weights=model.get_weights()[0].tolist())
    outside.note(config, "tensorflow", has_started=_has_started())


def train_by_hand(config, model):
    model.optimizer.build(model.trainable_variables)
    for epoch in range(training.restore_checkpoint(model), 5):
        outside.note(config, "epoch", epoch=epoch)
        outside.strike(config, epoch)
        model.train_on_batch(X[:32], Y[:32])
        training.save_checkpoint(model, epoch + 1)


def _has_started():
    """TensorFlow refuses this once it has run an op."""
    try:
        tf.config.threading.set_inter_op_parallelism_threads(7)
    except RuntimeError:
        return True
    return False
