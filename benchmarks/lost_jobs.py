"""Thirty pre-emptions in a row of a whole Spot job, with no notice. It is also the module file of those runs."""

import random
import subprocess
import time
import types
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import keras
import keras_tuner
import numpy as np
import tensorflow as tf

from benchmarks import contestants, workloads
from tests.support import warm
from tfx_flock import Replicas, Search, Vertex, cluster, training
from tfx_flock.testing import VertexEmulator

PREEMPTIONS, STEP_SECONDS, CHECKPOINT_SECONDS, WORKERS = 30, 0.05, 3, 2
LIFE_SECONDS = (6, 12)
"""How long a job trains before it is pre-empted."""
STEPS_PER_EPOCH, TRIALS, EPOCHS = 100, 28, {"search": 4, "training": 50}
"""More than thirty lives can do."""
MODULE = {"module_file": __file__}
SPOT = Vertex(project="p", region="us-central1", image="i", strategy="spot")


def _build(seed):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-3, momentum=0.9), "mse")
    return model


def _fit(model, config, callbacks=()):
    """Returns a number that every weight has a part in."""
    rows = np.random.RandomState(0).rand(4096, 8).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((rows, np.sin(9 * rows[:, :1]))).shuffle(1024, seed=1).repeat().batch(32)

    def step(batch, logs):
        time.sleep(config["seconds"])
        workloads.dump(config, "step", time=time.time(), replica=cluster.current().name)

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=step), *callbacks]
    model.fit(data, epochs=config["epochs"], steps_per_epoch=STEPS_PER_EPOCH, callbacks=callbacks, verbose=0)
    return float(sum(np.abs(weight).sum() for weight in model.get_weights()))


def tuner_fn(fn_args):
    class Seeded(keras_tuner.HyperModel):
        def build(self, hp):
            return _build(hp.Int("x", 1, TRIALS, step=1))

        def fit(self, hp, model, callbacks):
            return _fit(model, fn_args.custom_config, callbacks)

    return types.SimpleNamespace(tuner=keras_tuner.GridSearch(Seeded()), fit_kwargs={})


def run_fn(fn_args):
    with training.strategy().scope():
        model = _build(1)
    workloads.dump(fn_args.custom_config, "result", value=_fit(model, fn_args.custom_config))
    Path(fn_args.serving_model_dir).touch()


def _work(kind, step, seconds):
    config = {"properties": MODULE, "seconds": seconds, "epochs": EPOCHS[kind]}
    if kind == "search":
        rows = step.tune("unused", WORKERS, Search(checkpoint_interval=CHECKPOINT_SECONDS), **config)
        return sorted((row["x"], row["score"]) for row in rows)
    step.train(
        "unused", Replicas(workers=WORKERS, checkpoint_every=10**6, checkpoint_interval=CHECKPOINT_SECONDS), **config
    )
    return step.noted("result")[-1]["value"]


def _jobs(emulator, step):
    return [job for job in emulator.jobs if str(step.home) in str(job.job_spec)]


def latest_job(emulator, step):
    return _jobs(emulator, step)[-1].name


def _under_preemptions(kind, emulator):
    step, draws = contestants.fresh(), random.Random(1)
    step.backend = SPOT
    work, struck_at = step.in_background(_work, kind, step, STEP_SECONDS), time.time()
    for _ in range(PREEMPTIONS):
        while not any(noted["time"] > struck_at + 1 for noted in step.noted("step")[-1:]):
            assert not wait([work], 0.3).done, work.result()
        assert not wait([work], draws.uniform(*LIFE_SECONDS)).done, work.result()
        emulator.preempt(latest_job(emulator, step))
        struck_at = time.time()
    return work.result(), step


def _shares(kind, emulator):
    found, step = _under_preemptions(kind, emulator)
    calm = contestants.fresh()
    is_same = found == _work(kind, calm, 0)
    spans = {}
    for noted in step.noted("step"):
        spans.setdefault(noted["pid"], [noted["time"]] * 2)[1] = noted["time"]
    jobs = _jobs(emulator, step)
    paid = WORKERS * sum((job.end_time - job.create_time).total_seconds() for job in jobs)
    busy = sum(last - first for first, last in spans.values()) / paid
    repeated = busy * (1 - len(calm.noted("step")) / len(step.noted("step")))
    figures = {"same": is_same, "jobs": len(jobs), "start": 100 * (1 - busy), "repeated": 100 * repeated}
    figures |= {f"{name}_seconds": figures[name] / 100 * paid / WORKERS / PREEMPTIONS for name in ("start", "repeated")}
    return {f"{kind} {name}": value for name, value in figures.items()}


def lost_jobs():
    """Replicas start cold, as containers do."""
    with VertexEmulator() as emulator, mock.patch.object(subprocess, "Popen", warm.COLD_POPEN):
        search, training_run = ThreadPoolExecutor(2).map(_shares, EPOCHS, [emulator] * 2)
    return search | training_run
