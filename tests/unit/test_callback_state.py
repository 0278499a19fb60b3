"""Whatever a callback changes is restored, or the fit runs again. Either way, the result is the calm one."""

import collections
import dataclasses
import itertools
import os
import random
import tempfile
import time
import uuid

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras.src.engine import data_adapter

from tests.support.restarts import Job, X, Y, fit, line, rows

pytestmark = pytest.mark.usefixtures("unseeded_afterwards")
TOTAL = 0


def each_epoch(hook, K=keras):
    return [K.callbacks.LambdaCallback(on_epoch_end=hook)]


def in_a_closure(job):
    def see(epoch, logs):
        nonlocal best
        best = min(best, logs["loss"] + epoch)
        losses[epoch % 2].append(logs["loss"])

    best, losses = 99.0, collections.defaultdict(list)
    return fit(job, line(), callbacks=each_epoch(see)), best, losses


def in_a_global(job):
    def see(epoch, _logs):
        global TOTAL
        TOTAL += epoch + 1

    globals()["TOTAL"] = 0
    return fit(job, line(), callbacks=each_epoch(see)), TOTAL


def in_an_object_and_its_class(job):
    @dataclasses.dataclass
    class Tracker:
        draws: random.Random
        total: float = 0
        seen = []  # noqa: RUF012

        def see(self, epoch, _logs):
            self.total += self.draws.random()
            self.seen.append(epoch)

    tracker = Tracker(random.Random(1))
    return fit(job, line(), callbacks=each_epoch(tracker.see)), tracker.total, Tracker.seen


def in_the_model_that_an_eager_step_reads(job):
    class Annealed(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.scales, self.calls = tf_keras.layers.Dense(1, None, True, "zeros"), {"x": [1.0]}, 0

        def call(self, x):
            self.calls += 1
            return self.dense(x * self.scales["x"][-1] + self.calls / 100)

    (model := Annealed()).compile("sgd", "mse", run_eagerly=True)
    return fit(job, model, callbacks=each_epoch(lambda epoch, _: model.scales["x"].append(epoch + 2.0), tf_keras))


def in_a_variable_that_the_step_reads(job):
    weight, model = tf.Variable(1.0), line()
    model.compile("sgd", lambda y, found: weight * (y - found) ** 2)
    return fit(job, model, callbacks=each_epoch(lambda *_: weight.assign_add(1)))


def in_shared_arrays_and_files(job):
    class Keeping(keras.callbacks.Callback):
        def __init__(self, total, path):
            super().__init__()
            self.total, self.path, self.scale = total, path, tf.constant(1, tf.bfloat16)
            self.run, self.began = uuid.uuid4().hex, (time.time(), time.perf_counter(), os.getpid())

        def on_epoch_end(self, epoch, logs=None):
            self.total += epoch
            if not epoch:
                self.model.first_weights = self.model.get_weights()[0]
                self.model.save_weights(self.path)

    total, path = np.zeros(1), os.path.join(tempfile.mkdtemp(dir=job.store.folder.parent), "first.weights.h5")
    for _ in [{1: "keys that", "cannot": "be sorted"}]:
        fit(job, model := line(), callbacks=[Keeping(total, path)])
    return total.item(), os.path.exists(path), model.first_weights.tolist()


class Cycling(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.numbers = itertools.count(1)

    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate = 0.1 / next(self.numbers)


class CyclingWithState(Cycling):
    def get_state(self):
        return self.numbers.__reduce__()[1]

    def set_state(self, state):
        self.numbers = itertools.count(*state)


def behind_get_state(job):
    return fit(job, line(), callbacks=[CyclingWithState()])


def in_an_iterator(job):
    return fit(job, line(), callbacks=[Cycling()])


def in_a_generator(job):
    rates = (0.1 / number for number in itertools.count(1))
    return fit(job, line(), callbacks=[keras.callbacks.LearningRateScheduler(lambda *_: next(rates))])


def in_a_variable_that_the_data_reads(job):
    level, options = tf.Variable(1.0), tf.data.Options()
    options.experimental_optimization.inject_prefetch = options.experimental_warm_start = False
    data = rows().batch(4).map(lambda x, y: (x * level, y)).with_options(options)
    return fit(job, line(tf_keras), data, each_epoch(lambda *_: level.assign_add(0.5), tf_keras))


class Curriculum(tf_keras.utils.Sequence):
    level = served = 1

    def __len__(self):
        return 4

    def __getitem__(self, number):
        return X[number::4] * self.level, Y[number::4]

    def on_epoch_end(self):
        self.served += 1


def in_order():
    if hasattr(data_adapter, "_check_positive"):
        pytest.skip("This tf_keras reads Python data only in threads, so no two runs are alike.")
    return {"shuffle": False, "workers": 0}


def in_python_data(job):
    data = Curriculum()
    harder = each_epoch(lambda epoch, _: setattr(data, "level", 1 + epoch / 4), tf_keras)
    return fit(job, line(tf_keras), data, harder, **in_order())


def read_from_python_data(job):
    data, seen = Curriculum(), []
    fit(job, line(tf_keras), data, each_epoch(lambda *_: seen.append(data.served), tf_keras), **in_order())
    return seen


@pytest.mark.parametrize(
    "style",
    [
        in_a_closure,
        in_a_global,
        in_an_object_and_its_class,
        in_the_model_that_an_eager_step_reads,
        in_a_variable_that_the_step_reads,
        in_shared_arrays_and_files,
        behind_get_state,
    ],
)
def test_it_is_restored(tmp_path, style):
    job = Job(tmp_path, {6: "notice", 10: "kill"})
    assert job.calmly(lambda: style(job)) == job.run(lambda: style(job))
    assert (job.steps, "WARNING" in job.output) == (12 + 2, False)


@pytest.mark.parametrize(
    ("style", "reason"),
    [
        (in_an_iterator, "Cycling.numbers.0 has changed and cannot be stored. Give that callback get_state"),
        (in_a_generator, "has changed and cannot be stored"),
        (in_a_variable_that_the_data_reads, "its data reads the variable"),
        (in_python_data, "level changes as it trains, and its data uses it too"),
        (read_from_python_data, "served changes as it trains, and its data uses it too"),
    ],
)
def test_it_makes_the_fit_run_again(tmp_path, style, reason):
    job = Job(tmp_path, {10: "kill"})
    assert job.calmly(lambda: style(job)) == job.run(lambda: style(job))
    assert reason in job.output


def test_a_numbered_file_is_stored_once(tmp_path):
    def train():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(20_000), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(1e-5), "mse")
        folder = tempfile.mkdtemp(dir=tmp_path)
        saver = keras.callbacks.ModelCheckpoint(folder + "/{epoch}.weights.h5", save_weights_only=True)
        fit(job, model, callbacks=[saver], epochs=6)
        model.load_weights(folder + "/1.weights.h5")
        return sorted(os.listdir(folder)), model.get_weights()[0].tolist()

    def put(name, file, *args, **options):
        sizes.append(file.stat().st_size)
        store(name, file, *args, **options)

    job, sizes = Job(tmp_path, {13: "kill"}), []
    store, job.store.put = job.store.put, put
    assert job.calmly(train) == job.run(train)
    assert (job.steps, len(sizes)) == (24 + 1, 6 + 6)
    assert max(sizes) < 1.2 * min(sizes)
