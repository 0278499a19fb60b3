"""What a restart costs, in time and in memory. It is also the module file of those runs."""

import os
import resource
import signal
import threading
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from tensorflow.python.data.experimental.ops import testing
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.public import tfxio

from benchmarks import contestants, workloads
from tests.support.steps import write_examples
from tfx_flock import Replicas

EARLY, LATE, STEPS_PER_EPOCH, RESTARTS = 1000, 100_000, 1000, 3
NOTICE_SECONDS = 15
MODULE = {"module_file": __file__}


def give_notice():
    os.kill(os.getpid(), signal.SIGTERM)


class Watch(keras.callbacks.Callback):
    """Notes each run's first new step, and gives notice at the steps in `notices`."""

    def __init__(self, config, began):
        super().__init__()
        self.config, self.beginnings = config, iter([began])  # A plain number would be restored.

    def get_state(self):
        """A restart begins it afresh."""

    def set_state(self, state):
        pass

    def on_train_batch_end(self, batch, logs=None):
        if (began := next(self.beginnings, None)) or batch % 100 == 0:
            step = int(self.model.optimizer.iterations) - 1
            if began:
                workloads.dump(self.config, "first", step=step, seconds=time.monotonic() - began)
            elif step in self.config["notices"]:
                give_notice()


def line():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def train_on_examples(fn_args, config):
    began = time.monotonic()
    feature = {"name": "x", "type": "INT", "shape": {"dim": [{"size": 1}]}, "presence": {"min_fraction": 1}}
    options = tfxio.TensorFlowDatasetOptions(batch_size=8, shuffle_seed=config["seed"])
    rows = fn_args.data_accessor.tf_dataset_factory(fn_args.train_files, options, schema_pb2.Schema(feature=[feature]))
    rows = rows.map(lambda row: (row["x"] / 50_000, row["x"] / 50_000)).repeat()
    epochs = LATE // STEPS_PER_EPOCH + 1
    line().fit(rows, epochs=epochs, steps_per_epoch=STEPS_PER_EPOCH, callbacks=[Watch(config, began)], verbose=0)


def train_under_notices(_fn_args, config):
    (timer := threading.Timer(NOTICE_SECONDS, give_notice)).daemon = True
    timer.start()
    x = np.linspace(-1, 1, 8000, dtype="float32")[:, None]
    rows = tf.data.Dataset.from_tensor_slices((x, x)).shuffle(1000).batch(8).apply(testing.sleep(2000)).repeat()
    callbacks = [keras.callbacks.BackupAndRestore(config["notes"] + "/backup")] if config["backup"] else []
    line().fit(rows.prefetch(2), epochs=16, steps_per_epoch=STEPS_PER_EPOCH, callbacks=callbacks, verbose=0)


def train_large_table(_fn_args, config):
    def note_peak(*_):
        workloads.dump(config, "peak", pid=os.getpid(), megabytes=resource.getrusage(0).ru_maxrss / 1024)

    def begin(epoch, _logs):
        note_peak()
        if epoch == 2 and config["notice"] and not (mark := Path(config["notes"], "struck")).exists():
            mark.touch()
            give_notice()

    table = tf_keras.layers.Embedding(2_097_152, 64, "ones")
    model = tf_keras.Sequential([tf_keras.Input((1,)), table, tf_keras.layers.Dense(1)])
    model.compile(tf_keras.optimizers.legacy.Adagrad(0.01), "mse")
    ids = np.random.default_rng(0).integers(0, 2_000_000, (6400, 1))
    callbacks = [tf_keras.callbacks.LambdaCallback(on_epoch_begin=begin)]
    model.fit(ids, np.zeros(6400), epochs=4, shuffle=False, callbacks=callbacks, verbose=0)
    note_peak()


def run_fn(fn_args):
    globals()[fn_args.custom_config["function"]](fn_args, fn_args.custom_config)
    Path(fn_args.serving_model_dir).touch()


def _train(function, replicas=None, **config):
    step = contestants.fresh()
    write_examples(step.root / "examples", range(50_000))
    began = time.monotonic()
    step.train("unused", replicas, properties=MODULE, function=function.__name__, **config)
    return step, time.monotonic() - began


def first_new_step():
    found, notices = {}, [first + 100 * number for first in (EARLY, LATE) for number in range(RESTARTS)]
    for name, seed in {"seeded": 1, "unseeded": None}.items():
        step, _ = _train(train_on_examples, seed=seed, notices=notices)
        restarts = step.noted("first")[1:]
        assert [noted["step"] for noted in restarts] == [each + 1 for each in notices]
        found[f"{name}_early"] = np.median([noted["seconds"] for noted in restarts[:RESTARTS]])
        found[f"{name}_late"] = np.median([noted["seconds"] for noted in restarts[RESTARTS:]])
    return found


def under_notices():
    return {
        "ours": _train(train_under_notices, backup=False)[1],
        "peer": _train(train_under_notices, Replicas(checkpoint_every=0, max_restarts=100), backup=True)[1],
    }


def checkpoint_memory():
    none, _ = _train(train_large_table, Replicas(checkpoint_every=0), notice=False)
    ours, _ = _train(train_large_table, Replicas(checkpoint_interval=0), notice=True)
    saving, resuming = {noted["pid"]: noted["megabytes"] for noted in ours.noted("peak")}.values()
    return {"none": none.noted("peak")[-1]["megabytes"], "saving": saving, "resuming": resuming}
