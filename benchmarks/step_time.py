"""A two-worker training step, beside that of the same script started by hand. It is a module file too.

A shared machine's speed drifts by a third within a minute, so the jobs run at once and take short turns.
"""

import json
import os
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras

from benchmarks import contestants, workloads
from tests.support.waiting import until
from tfx_flock import Local, Replicas
from tfx_flock.processes import resources

JOBS = ("ours", "inexact", "by_hand")
EPOCHS, STEPS, STEPS_IN_A_TURN = 6, 200, 20


class Turns(tf_keras.callbacks.Callback):
    """For the chief, which holds its worker back too. The size of a file counts the turns taken."""

    def __init__(self, config):
        super().__init__()
        self._supports_tf_logs = True
        self.config, self.began, self.seconds = config, None, []

    def on_train_batch_begin(self, batch, logs=None):
        if batch % STEPS_IN_A_TURN == 0:
            if self.began:
                self.pass_on()
            counter, own = Path(self.config["counter"]), JOBS.index(self.config["job"])
            until(lambda: counter.stat().st_size % len(JOBS) == own, 300)
            self.began = time.perf_counter()

    def on_train_end(self, logs=None):
        self.pass_on()
        # The first epoch traces, and during the last turn other jobs end.
        turns = self.seconds[STEPS // STEPS_IN_A_TURN : -1]
        workloads.dump(self.config, "step", seconds=float(np.mean(turns)) / STEPS_IN_A_TURN)

    def pass_on(self):
        self.seconds.append(time.perf_counter() - self.began)
        with open(self.config["counter"], "a") as counter:
            counter.write(".")


def train(config, model_dir):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        hidden = [tf_keras.layers.Dense(256, "relu") for _ in range(2)]
        model = tf_keras.Sequential([tf_keras.Input((256,)), *hidden, tf_keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    rows = np.random.RandomState(0).rand(512, 256).astype("float32")
    data = tf.data.Dataset.from_tensors((rows, rows[:, :1])).repeat()
    callbacks = [Turns(config)] if strategy.extended.should_checkpoint else []
    model.fit(data, steps_per_epoch=STEPS, epochs=EPOCHS, callbacks=callbacks, verbose=0)
    model.save_weights(os.path.join(model_dir, "weights"))


def run_fn(fn_args):
    train(fn_args.custom_config, fn_args.serving_model_dir)


def _train_by_hand(cluster, index, config):
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
    train(config, os.path.join(config["notes"], str(index)))


def step_time():
    steps, ports = {job: contestants.fresh() for job in JOBS}, resources.Ports()
    steps["inexact"].backend = Local(env={"TFX_FLOCK_EXACT": "0"})
    (counter := steps["ours"].notes / "turns").touch()
    work = {"properties": {"module_file": __file__}, "counter": str(counter)}
    running = [
        steps[job].in_background(steps[job].train, "unused", Replicas(workers=2), **work, job=job) for job in JOBS[:2]
    ]
    cluster = {"worker": [f"127.0.0.1:{ports.take()}" for _ in range(2)]}
    config = {"notes": str(steps["by_hand"].notes), "counter": str(counter), "job": "by_hand"}
    threads = resources.divide(2, len(os.sched_getaffinity(0)), [], os.environ)[0]  # As our workers get.
    contestants.run_all(_train_by_hand, [(cluster, index, config) for index in range(2)], threads)
    for each in running:
        each.result(contestants.DEADLINE)
    ports.close()
    return {job: 1000 * step.noted("step")[0]["seconds"] for job, step in steps.items()}
