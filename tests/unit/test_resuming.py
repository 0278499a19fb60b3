"""What a restarted `fit` gives, beside the same fit left alone. The faults strike in this process."""

import functools
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.support.restarts import Job
from tfx_flock.recovery.policy import SavePolicy

X = np.linspace(-1, 1, 32, dtype="float32").reshape(16, 2)
Y = X @ np.array([[2.0], [-1.0]], "float32")


@pytest.fixture(autouse=True)
def unseeded_afterwards():
    yield
    tf.random.set_seed(None)


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def line(K=keras, rate=0.1, eagerly=True):
    model = K.Sequential([K.Input((2,)), K.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(K.optimizers.SGD(rate, momentum=0.5), "mse", run_eagerly=eagerly)
    return model


def fit(job, model, data=None, callbacks=(), epochs=3, **options):
    """Four steps an epoch."""
    counter = job.counter(keras if isinstance(model, keras.Model) else tf_keras)
    data = rows().batch(4) if data is None else data
    history = model.fit(data, epochs=epochs, callbacks=[*callbacks, counter], verbose=0, **options)
    return history.history, [array.tolist() for array in model.get_weights()]


@pytest.mark.parametrize(("K", "fault", "repeated"), [(keras, "kill", 2), (tf_keras, "notice", 0)])
def test_a_fault_inside_an_epoch_repeats_only_what_followed_the_last_save(tmp_path, K, fault, repeated):
    def train():
        K.utils.set_random_seed(1)
        model = K.Sequential([K.Input((2,)), K.layers.Dropout(0.3), K.layers.Dense(1)])
        model.compile("adam", "mse")
        return fit(job, model, rows().shuffle(16).batch(4))

    job = Job(tmp_path, {6: fault})
    assert job.calmly(train) == job.run(train)
    assert (job.starts, job.steps) == (2, 12 + repeated)
    assert [epoch.done for epoch in job.listeners[-1].epochs] == [1, 2, 3]


def test_a_long_epoch_is_saved_as_time_passes(tmp_path):
    def train():
        return fit(job, line(), rows().repeat().batch(4), epochs=1, steps_per_epoch=12)

    job = Job(tmp_path, {11: "kill"}, functools.partial(SavePolicy, 4, 0, 0, lambda: job.steps))
    assert job.calmly(train) == job.run(train)
    assert job.steps == 12 + 3
    assert "resumes after step 8 of epoch 1." in job.said[0]


def test_a_kill_after_the_fit_repeats_no_training(tmp_path):
    def train():
        stop = keras.callbacks.EarlyStopping("loss", min_delta=9, patience=1, restore_best_weights=True)
        result = fit(job, line(), callbacks=[stop], epochs=9)
        job.step()
        return result

    job = Job(tmp_path, {9: "kill"})
    assert job.calmly(train) == job.run(train)
    assert (job.starts, job.steps) == (2, job.calm_steps + 1)


def split_after_an_unseeded_shuffle():
    return rows().repeat(2).shuffle(32, reshuffle_each_iteration=False).take(16).batch(4)


def vocabulary_from_an_unseeded_order():
    words = tf.data.Dataset.from_tensor_slices([f"w{number}" for number in range(999)]).shuffle(999)
    (lookup := keras.layers.StringLookup()).adapt(words.take(9).batch(9))
    vocabulary_from_an_unseeded_order.lookup = lookup
    return rows().batch(4).map(lambda *batch: (lookup("w"), batch)[1])


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (split_after_an_unseeded_shuffle, "split off after a shuffle with no seed"),
        (vocabulary_from_an_unseeded_order, "runs from its start"),
    ],
)
def test_a_fit_that_cannot_be_restored_is_run_again_and_says_so(tmp_path, data, reason):
    job = Job(tmp_path, {9: "kill"})
    job.run(lambda: fit(job, line(), data()))
    assert job.steps == 9 + 12
    assert reason in " ".join(job.said)


def test_what_a_callback_keeps_elsewhere_is_restored_or_named(tmp_path):
    def train():
        class Tracker:
            best = 0

            def see(self, epoch):
                self.best = epoch

        class Keeping(keras.callbacks.Callback):
            losses = []  # noqa: RUF012

            def __init__(self, total, path):
                super().__init__()
                self.total, self.path, self.scale = total, path, tf.constant(1, tf.bfloat16)

            def on_epoch_end(self, epoch, logs=None):
                self.total += epoch
                self.losses.append(logs["loss"])
                self.model.best_weights = self.model.get_weights()
                if not epoch:
                    self.model.save_weights(self.path)

        tracker, total = Tracker(), np.zeros(1)
        path = os.path.join(tempfile.mkdtemp(dir=tmp_path), "first.weights.h5")
        watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: tracker.see(epoch))
        for _ in [{1: "keys that", "cannot": "be sorted"}]:
            fit(job, line(), callbacks=[Keeping(total, path), watch], epochs=4)
        return total.item(), os.path.exists(path)

    job = Job(tmp_path, {9: "kill"})
    assert (job.run(train), job.steps) == ((0 + 1 + 2 + 3, True), 17)
    assert "Keeping did not get back losses, model.best_weights" in " ".join(job.said)
    assert "LambdaCallback did not get back tracker" in " ".join(job.said)


def test_fits_in_two_threads_are_each_watched_and_resumed(tmp_path):
    def train():
        together = threading.Barrier(2, timeout=60)

        def train_one(rate):
            meet = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch == 0 and together.wait())
            stop = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch == 2 and job.step())
            model = line(rate=rate, eagerly=False)
            history = model.fit(rows().batch(4), epochs=3, callbacks=[meet, stop], verbose=0)
            return history.history, model.get_weights()[0].tolist()

        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(train_one, [0.1, 0.01] if job.starts < 2 else [0.01, 0.1]))

    job = Job(tmp_path, {1: "kill", 2: "kill"})
    wanted = job.calmly(train)
    assert job.run(train) == wanted[::-1]
    assert sorted([epoch.logs["loss"] for epoch in each.epochs] for each in job.listeners[-2:]) == sorted(
        history["loss"] for history, _ in wanted
    )
    assert len(job.store.names()) == 2
    assert "resumes after epoch 2" in " ".join(job.said)


def test_a_backup_that_is_kept_for_a_later_fit_stays_in_charge(tmp_path):
    def train():
        model, backup = (
            line(),
            keras.callbacks.BackupAndRestore(tempfile.mkdtemp(dir=tmp_path), delete_checkpoint=False),
        )
        return [fit(job, model, callbacks=[backup], epochs=epochs) for epochs in (2, 3)]

    job = Job(tmp_path)
    assert job.calmly(train) == job.run(train)
