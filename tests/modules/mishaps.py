"""Code that hangs, handles SIGTERM itself or cannot be restored. `custom_config["case"]` names a function here."""

import os
import signal
import subprocess
import sys
import threading
import time
import types

import keras
import keras_tuner
import numpy as np
import tensorflow as tf
import tf_keras
from witness import first_time, note, replica_pid, save_result

from tfx_flock import cluster, training

X = np.linspace(-1, 1, 64, dtype="float32").reshape(32, 2)
Y = X @ np.array([[2.0], [-1.0]], "float32")


def linear(K=keras):
    model = K.Sequential([K.Input((2,)), K.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=not tf.distribute.has_strategy())
    return model


def fit(config, model, at_epoch_2, data=(X, Y), callbacks=()):
    def begin(epoch, _logs):
        note(config, "epoch", epoch=epoch, first=model.get_weights()[0].tolist())
        if epoch == 2 and first_time(config, "struck"):
            at_epoch_2()

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=begin), *callbacks]
    model.fit(*data, epochs=4, verbose=0, callbacks=callbacks)
    return int(model.optimizer.iterations)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def give_notice():
    os.kill(replica_pid(), signal.SIGTERM)
    time.sleep(0.5)


def own_handler(config):
    model = linear()

    def handle(*_):
        note(config, "handled")
        model.stop_training = True
        if config["exits"]:
            sys.exit(143)

    signal.signal(signal.SIGTERM, handle)
    return fit(config, model, give_notice)


def own_handler_and_own_loop(config):
    stop, steps = threading.Event(), 0
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    while steps < 4 and not stop.is_set():
        steps += 1
        if first_time(config, "struck"):
            give_notice()
    return steps


def unseeded(config):
    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(32).batch(2)
    note(config, "split", rows=np.random.permutation(9).tolist(), weights=(model := linear()).get_weights()[0].tolist())
    return fit(config, model, die, [data])


def fails_once(config):
    import late_neighbour  # noqa: F401

    return fit(config, linear(), lambda: 1 / 0)


def dies_at_every_epoch(config):
    model = linear()
    every = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: n and first_time(config, f"{n}") and die())
    return fit(config, model, bool, callbacks=[every])


def worker_dies_after_the_chief(config):
    if not cluster.current().is_chief:
        time.sleep(2)
        die()
    return 1


def meets_its_peer_after_a_wait(config):
    strategy = training.strategy()
    one = strategy.run(lambda: tf.constant(1))
    strategy.reduce("SUM", one, axis=None)
    if cluster.current().is_chief and first_time(config, "waited"):
        note(config, "waiting")
        time.sleep(120)
    return strategy.reduce("SUM", one, axis=None).numpy()


def chief_saves_alone(config):
    with training.strategy().scope():
        model = linear(tf_keras)
    options = tf.data.Options()
    options.autotune.enabled = False  # Its thread may take longer to end than the test's stall_timeout.
    model.fit(tf.data.Dataset.from_tensor_slices((X, Y)).batch(32).with_options(options), verbose=0)
    if cluster.current().is_chief:
        model.save(config["notes"] + "/saved")


def waits_for_ever(_config):
    threading.Event().wait()


def slow_and_busy(config):
    """Each part outlasts `stall_timeout`, and the worker has nothing to do all along."""
    if cluster.current().is_chief:
        deadline = time.monotonic() + 4
        while time.monotonic() < deadline:
            pass
        pause = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep(0.5))
        linear().fit(X, Y, batch_size=4, verbose=0, callbacks=[pause])
    return 1


def run_fn(fn_args):
    note(fn_args.custom_config, "began")
    save_result(fn_args, globals()[fn_args.custom_config["case"]](fn_args.custom_config))


def tuner_fn(fn_args):
    config = fn_args.custom_config
    if config["case"] == "waits_for_ever":
        waits_for_ever(config)

    class Tuner(keras_tuner.GridSearch):
        def run_trial(self, trial):
            if config["case"] in globals():
                return globals()[config["case"]](config)
            if (x := trial.hyperparameters.Int("x", 0, 3, step=1)) in config["hangs"]:
                daemon = subprocess.run(["sh", "-c", "setsid sleep 150 >&- 2>&- & echo $!"], capture_output=True)
                note(config, "started", pids=[subprocess.Popen(["sleep", "150"]).pid, int(daemon.stdout)])
                waits_for_ever(config)
            if x == 3:
                note(config, "last")
                time.sleep(1)
            return x

    return types.SimpleNamespace(tuner=Tuner(directory=fn_args.working_dir), fit_kwargs={})
