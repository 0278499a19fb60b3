"""The work that is repeated under pre-emption. It is also the module file of those runs."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from benchmarks import contestants, workloads
from tests.support.family import ancestor

EPOCHS, STEPS_PER_EPOCH, STEP_SECONDS, NOTICE_SECONDS = 8, 1000, 0.025, 60
MODULE = {"module_file": __file__}


def train(config, callbacks=()):
    workloads.dump(config, "process")
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    rows = np.random.rand(4096, 8).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((rows, rows[:, :1])).shuffle(1024).repeat().batch(32)

    def step(batch, logs):
        time.sleep(STEP_SECONDS)
        workloads.dump(config, "step", time=time.time())

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=step), *callbacks]
    model.fit(data, epochs=EPOCHS, steps_per_epoch=STEPS_PER_EPOCH, callbacks=callbacks, verbose=0)


def run_fn(fn_args):
    train(fn_args.custom_config)
    Path(fn_args.serving_model_dir).touch()


def _train_with_backup(config):
    train(config, [keras.callbacks.BackupAndRestore(os.path.join(config["notes"], "backup"))])


def _ours():
    step = contestants.fresh()
    job = step.in_background(step.train, "unused", properties=MODULE)
    while not wait([job], NOTICE_SECONDS).done:
        ancestor(step.noted("process")[-1]["pid"]).send_signal(signal.SIGTERM)
    job.result()
    return step.noted("step")


def _backup_and_restore():
    step = contestants.fresh()
    while True:
        process = contestants.CONTEXT.Process(target=_train_with_backup, args=({"notes": str(step.notes)},))
        process.start()
        process.join(NOTICE_SECONDS)
        if process.exitcode is not None:
            assert process.exitcode == 0
            return step.noted("step")
        process.terminate()
        process.join()


def repeated():
    with ThreadPoolExecutor(2) as threads:  # The steps only sleep, so both can run at once.
        ours, peer = threads.map(lambda run: run(), [_ours, _backup_and_restore])
    share = {
        name: 100 * (len(steps) / (EPOCHS * STEPS_PER_EPOCH) - 1)
        for name, steps in {"ours": ours, "peer": peer}.items()
    }
    return {**share, "pause": float(np.diff([step["time"] for step in ours]).max())}
