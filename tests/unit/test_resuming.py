"""What a restarted `fit` gives, beside the same fit left alone. The faults strike in this process."""

import functools
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import pytest
import tf_keras

from tests.support.restarts import Job, fit, line, rows
from tfx_flock.recovery.policy import SavePolicy

pytestmark = pytest.mark.usefixtures("unseeded_afterwards")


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
    assert len({name.partition(".")[0] for name in job.store.names()}) == 2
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
