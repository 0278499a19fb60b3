"""Trains a small model in each way that a run_fn might. `reference` is the same on one process."""

import importlib
import json
import os
import signal
import time

import numpy as np
import tensorflow as tf
from witness import first_time, note

import tfx_flock

_RANDOM = np.random.RandomState(0)
X = _RANDOM.randn(32, 3).astype("float32")
Y = X @ np.array([[1.0], [-2.0], [0.5]], "float32")
BATCH, EPOCHS = 8, 4


def data():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH)


def build(keras):
    layer = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.1))
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile(optimizer=keras.optimizers.SGD(0.05, momentum=0.5), loss="mse")
    return model


def weights(model):
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()]).tolist()


def custom_loop(model, strategy, on_epoch):
    def on_replica(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(x) - y) ** 2) / BATCH
        gradients = tape.gradient(loss, model.trainable_weights)
        model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))

    step = tf.function(lambda batch: strategy.run(on_replica, args=batch), autograph=False)
    with strategy.scope():
        model.optimizer.build(model.trainable_weights)
    for epoch in range(tfx_flock.training.restore_checkpoint(model), EPOCHS):
        on_epoch(epoch)
        for batch in strategy.experimental_distribute_dataset(data()):
            step(batch)
        tfx_flock.training.save_checkpoint(model, epoch + 1)


def reference(library):
    model = build(importlib.import_module(library))
    model.fit(data(), epochs=EPOCHS, verbose=0)
    return weights(model)


def run_fn(fn_args):
    config = fn_args.custom_config
    keras, name = importlib.import_module(config["keras"]), tfx_flock.cluster.current().name
    note(
        config,
        "began",
        name=name,
        tf_config=json.loads(os.environ.get("TF_CONFIG", "null")),
        hyperparameters=fn_args.hyperparameters,
    )
    strategy = tf.distribute.get_strategy() if config.get("no_strategy") else tfx_flock.training.strategy()
    with strategy.scope():
        model = build(keras)

    def on_epoch(epoch, _logs=None):
        note(config, "epoch", name=name, epoch=epoch)
        if [name, epoch] == config.get("at"):
            misbehave(config, fn_args)

    if config.get("loop"):
        custom_loop(model, strategy, on_epoch)
    else:
        callbacks = [
            keras.callbacks.LambdaCallback(on_epoch_begin=on_epoch),
            keras.callbacks.TensorBoard(fn_args.model_run_dir, write_graph=False),
        ]
        if seconds := config.get("step_seconds"):
            slowly = keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda batch, logs: (note(config, "step", name=name), time.sleep(seconds))
            )
            callbacks.append(slowly)
        if config.get("backup"):
            callbacks.append(keras.callbacks.BackupAndRestore(os.path.join(fn_args.model_run_dir, "backup")))
        history = model.fit(
            data().repeat(), steps_per_epoch=len(X) // BATCH, epochs=EPOCHS, callbacks=callbacks, verbose=2
        )
        note(config, "history", name=name, loss=history.history["loss"])
    options = getattr(strategy.extended, "_communication_options", None)
    note(
        config,
        "weights",
        name=name,
        weights=weights(model),
        strategy=type(strategy).__name__,
        collectives=options and options.implementation.name,
    )
    if config.get("save", True):
        os.makedirs(fn_args.serving_model_dir, exist_ok=True)
        if config.get("exports"):
            (model.export if config["keras"] == "keras" else model.save)(fn_args.serving_model_dir)
        with open(os.path.join(fn_args.serving_model_dir, f"saved-by-{name}"), "w"):
            pass


def misbehave(config, fn_args):
    os.makedirs(fn_args.serving_model_dir, exist_ok=True)
    if config["fault"] == "raise":
        raise ZeroDivisionError("run_fn went wrong")
    if config["fault"] == "kill" or first_time(config, "fault"):
        with open(os.path.join(fn_args.serving_model_dir, "half-written"), "w"):
            pass
        if config["fault"] == "wait once":
            note(config, "waiting")
            time.sleep(120)
        os.kill(os.getpid(), signal.SIGKILL)


def eval_fn(fn_args, checkpoint):
    # Made here on purpose: it must not wait for the training replicas, or fail for lack of a place among them.
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        model = build(importlib.import_module(fn_args.custom_config["keras"]))
    model.load_weights(checkpoint)
    note(fn_args.custom_config, "evaluated", weights=weights(model))
    return {"error": np.mean((model(X) - Y) ** 2)}
