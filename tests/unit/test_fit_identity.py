"""A checkpoint is restored only into the fit that saved it, and only if it gives the saved model."""

import dataclasses
import itertools
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.support.restarts import Job, X, Y, fit, line, rows
from tfx_flock.frameworks.keras.variable import Variable

pytestmark = pytest.mark.usefixtures("unseeded_afterwards")


class Scaled(tf_keras.layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def call(self, x):
        return x * self.factor


def scaled(factor, eagerly=False):
    model = tf_keras.Sequential([tf_keras.Input((2,)), Scaled(factor), tf_keras.layers.Dense(1, None, True, "zeros")])
    model.compile("sgd", "mse", run_eagerly=eagerly)
    return model


def with_loss(scale, eagerly):
    model = line()
    model.compile("sgd", lambda y, found: scale * (y - found) ** 2, run_eagerly=eagerly)
    return model


def built_late(seed):
    tf_keras.utils.set_random_seed(seed)
    model = tf_keras.Sequential([tf_keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def decaying(factor):
    return [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * factor**epoch)]


class Batches(keras.utils.PyDataset):
    def __init__(self, sign):
        super().__init__()
        self.sign = sign

    def __len__(self):
        return 4

    def __getitem__(self, number):
        return X[number::4], Y[number::4] * (self.sign if number else 1)


class FromFile(Batches):
    def __init__(self, path):
        super().__init__(1)
        self.path, self.stored = path, np.load(path)

    def __getitem__(self, number):
        return X[number::4], np.load(self.path)["y"][number::4]


def stored(job, year):
    (folder := job.store.folder.parent / f"202{year}").mkdir(exist_ok=True)
    np.savez(folder / "rows.npz", y=Y * year)
    return folder / "rows.npz"


def looking_up(words):
    lookup = keras.layers.StringLookup(vocabulary=words)
    return rows().batch(4).map(lambda x, y: (x * tf.cast(lookup("a"), tf.float32), y))


VARIANTS = {
    "the learning rate": lambda job, n: fit(job, line(rate=0.1 / n)),
    "a constant in a traced step": lambda job, n: fit(job, scaled(n)),
    "an array in a traced step": lambda job, n: fit(job, scaled(np.float32([1, n]))),
    "a constant in an eager step": lambda job, n: fit(job, scaled(n, eagerly=True)),
    "a loss's closure": lambda job, n: fit(job, with_loss(n, eagerly=True)),
    "the seed of weights that the first step makes": lambda job, n: fit(job, built_late(n)),
    "a schedule that acts later": lambda job, n: fit(job, line(), callbacks=decaying(1 / n)),
    "a function of the data": lambda job, n: fit(job, line(), rows().batch(4).map(lambda x, y: (x, y * n))),
    "a vocabulary in the data": lambda job, n: fit(job, line(), looking_up(["a", "b"][:: 3 - 2 * n])),
    "the seed of the order": lambda job, n: fit(job, line(), rows().shuffle(16, seed=n).batch(4)),
    "which label has which row": lambda job, n: fit(job, line(), X, y=np.roll(Y, n), batch_size=4, shuffle=False),
    "an attribute of Python data": lambda job, n: fit(job, line(), Batches(n), shuffle=False),
    "the file of Python data": lambda job, n: fit(job, line(), FromFile(stored(job, n)), shuffle=False),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_sweep_that_skips_what_is_done_gives_each_fit_its_own_result(tmp_path, variant):
    """Nothing at the call tells the two fits apart. The second is killed too, and resumes."""

    def train():
        while len(results) < 2:
            results.append(VARIANTS[variant](job, len(results) + 1))
            job.step()
        return list(results)

    job, results = Job(tmp_path, {13: "kill", 13 + 9: "kill"}), []
    wanted = job.calmly(train)
    results.clear()
    assert job.run(train) == wanted
    assert wanted[0] != wanted[1]
    assert "runs from its start, as it differs from the saved one in" in job.output
    assert job.steps == job.calm_steps + 1


def test_a_loop_s_variable_keeps_each_fit_s_checkpoint_apart(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Recipe:
        rate: float

    def train():
        for recipe in (Recipe(0.1), Recipe(0.01)):
            if recipe.rate not in results:
                results[recipe.rate] = fit(job, line(rate=recipe.rate))
        return dict(results)

    job, results = Job(tmp_path, {12 + 9: "kill"}), {}
    wanted = job.calmly(train)
    results.clear()
    assert (job.run(train), job.steps) == (wanted, job.calm_steps + 1)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: tf.random.normal([2]),
        lambda: np.random.default_rng().normal(size=2).astype("float32"),
        lambda: tf.random.Generator.from_non_deterministic_state().normal([2]),
    ],
    ids=["tf.random", "default_rng", "Generator"],
)
def test_an_unseeded_constant_is_drawn_again_alike(tmp_path, draw):
    def train():
        drawn.append(np.asarray(factor := draw()).tolist())
        fit(job, scaled(factor))

    job, drawn = Job(tmp_path, {9: "kill"}), []
    job.run(train)
    assert (drawn[0], job.steps) == (drawn[1], 13)


def test_a_model_that_answers_otherwise_is_trained_again(tmp_path):
    """Its constant acts only outside of training, where no step shows it."""

    class Calibrated(keras.layers.Layer):
        def call(self, x, training=False):
            return x if training else x + offset

    def train():
        nonlocal offset
        offset = next(offsets)
        model = keras.Sequential([line(), Calibrated()])
        model.compile("sgd", "mse")
        fit(job, model)

    job, offset, offsets = Job(tmp_path, {5: "kill"}), 0, itertools.count()
    job.run(train)
    assert "does not give the saved model's answer" in job.output
    assert job.steps == 5 + 12


@pytest.mark.parametrize("K", [keras, tf_keras])
def test_weights_that_are_not_loaded_are_noticed(tmp_path, monkeypatch, K):
    def train():
        return fit(job, line(K, eagerly=False), rows().shuffle(16, seed=1).batch(4))

    monkeypatch.setattr(Variable, "write", lambda *_: None)
    job = Job(tmp_path, {9: "kill"})
    assert job.calmly(train) == job.run(train)
    assert (job.starts, job.steps) == (4, 9 + 12)


@pytest.mark.parametrize("damaged", [1, 2])
@pytest.mark.parametrize("error", [None, PermissionError])
def test_a_checkpoint_that_cannot_be_read_gives_way_to_an_older_one(tmp_path, damaged, error):
    def fetch(name, target):
        shutil.copyfile(job.store.folder / name, target)
        if name in sorted(job.store.names())[-damaged:]:
            target.write_bytes(target.read_bytes()[:-99])
            if error:
                raise error

    job = Job(tmp_path, {9: "kill"})
    job.store.fetch = fetch
    assert job.calmly(lambda: fit(job, line())) == job.run(lambda: fit(job, line()))
    assert (job.starts, job.steps) == (2, 13 + 4 * damaged)
    assert "one of its checkpoints cannot be used" in job.output


SPLITS = {
    "once": lambda numbers: numbers.shuffle(999, reshuffle_each_iteration=False),
    "cached": lambda numbers: numbers.shuffle(999).cache(),
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("is_same", [True, False])
def test_rows_that_are_split_off_with_no_seed_resume_only_if_they_are_the_same(tmp_path, split, is_same):
    def train():
        if not is_same and job.starts == 1:
            rows().shuffle(16)
        mixed = SPLITS[split](rows().repeat(2))
        order.append([y.tolist() for _, y in mixed.as_numpy_iterator()])
        fit(job, line(), mixed.take(16).batch(4))

    job, order = Job(tmp_path, {9: "kill"}), []
    job.run(train)
    assert (order[0] == order[1], job.steps) == (is_same, 13 if is_same else 9 + 12)


@pytest.mark.parametrize(("count", "is_same", "steps"), [(9, True, 13), (9, False, 9 + 12), (999, False, 13)])
def test_what_is_adapted_in_no_seeded_order_resumes_only_if_it_is_the_same(tmp_path, count, is_same, steps):
    def train():
        if not is_same and job.starts == 1:
            rows().shuffle(16)
        numbers = tf.data.Dataset.range(999, output_type=tf.float32).shuffle(999).take(count).batch(9)
        (scaling := keras.layers.Normalization(axis=None)).adapt(numbers)
        model = keras.Sequential([keras.Input((2,)), scaling, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        fit(job, model, rows().shuffle(16).batch(4))

    job = Job(tmp_path, {9: "kill"})
    job.run(train)
    assert job.steps == steps
