"""How a restarted fit gets back to its place in the data, and how much it reads on the way."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.public import tfxio

from tests.support.restarts import Job, X, Y, fit, line, rows
from tests.support.searches import Clock
from tfx_flock.frameworks.keras.counted_step import CountedStep
from tfx_flock.frameworks.tensorflow import positions
from tfx_flock.recovery import rereading
from tfx_flock.recovery.versions import Versions

pytestmark = pytest.mark.usefixtures("unseeded_afterwards")


@pytest.fixture
def replay(monkeypatch):
    """Counts the batches that are read again, and the steps that are called in vain."""
    counts, skip_batch, skip = {"batches": 0, "calls": 0}, positions.skip_batch, CountedStep._skip

    def counting(name, function):
        return lambda *args: (counts.update({name: counts[name] + 1}), function(*args))[1]

    monkeypatch.setattr(positions, "skip_batch", counting("batches", skip_batch))
    monkeypatch.setattr(CountedStep, "_skip", counting("calls", skip))
    return counts


def examples(folder, seed):
    """What `data_accessor.tf_dataset_factory` gives."""
    with tf.io.TFRecordWriter(path := str(folder / "rows.gz"), "GZIP") as writer:
        for x, y in zip(X, Y, strict=True):
            feature = {name: tf.train.Feature(float_list={"value": each}) for name, each in (("x", x), ("y", y))}
            writer.write(tf.train.Example(features={"feature": feature}).SerializeToString(deterministic=True))
    common = {"type": "FLOAT", "presence": {"min_fraction": 1}}
    features = [{"name": name, "shape": {"dim": [{"size": size}]}, **common} for name, size in (("x", 2), ("y", 1))]
    options = tfxio.TensorFlowDatasetOptions(batch_size=4, label_key="y", shuffle_seed=seed, shuffle_buffer_size=8)
    source = tfxio.TFExampleRecord(path, schema=schema_pb2.Schema(feature=features), telemetry_descriptors=["test"])
    return source.TensorFlowDataset(options).map(lambda given, y: (given["x"], y))


@pytest.mark.parametrize(("K", "fault"), [(keras, "notice"), (tf_keras, "kill")])
def test_seeded_examples_are_not_read_again(tmp_path, replay, K, fault):
    def train():
        return fit(job, line(K, eagerly=False), examples(tmp_path, 1), steps_per_epoch=50)

    job = Job(tmp_path, {123: fault})
    assert job.calmly(train) == job.run(train)
    assert (job.steps, replay["batches"]) == (150 if fault == "notice" else 173, 0)
    assert replay["calls"] <= 2 * 3


UNSEEDED = {
    "examples": lambda folder: (examples(folder, None), {"steps_per_epoch": 4}),
    "python": lambda _: (
        rows().shuffle(16).batch(4).map(lambda *batch: _through_python(batch)).repeat(),
        {"steps_per_epoch": 4},
    ),
    "cached": lambda _: (rows().cache().shuffle(16).batch(4), {}),
    "arrays": lambda _: (X, {"y": Y, "batch_size": 4}),
}


def _through_python(batch):
    return tuple(tf.ensure_shape(tf.numpy_function(np.copy, [each], tf.float32), each.shape) for each in batch)


@pytest.mark.parametrize("kind", UNSEEDED)
def test_unseeded_data_resumes_and_is_not_read_again(tmp_path, replay, kind):
    def train():
        data, options = UNSEEDED[kind](tmp_path)
        fit(job, model := line(eagerly=False), data, **options)
        return int(model.optimizer.iterations)

    job = Job(tmp_path, {7: "notice"})
    assert (job.run(train), job.steps, replay["batches"]) == (12, 12, 0)


ORDERED = {
    "unknown length": lambda: rows().filter(lambda x, _: x[0] > -2).shuffle(16, seed=1).batch(1),
    "cached": lambda: rows().cache().shuffle(16, seed=1).batch(1),
    "mixed": lambda: tf.data.Dataset.sample_from_datasets([rows().take(1), rows().skip(1)], seed=1).batch(1),
    "seeded noise": lambda: rows().batch(1).map(lambda x, y: (x + tf.random.normal([2], seed=1) / 9, y)),
}


@pytest.mark.parametrize(
    ("kind", "K", "together"),
    [
        ("unknown length", keras, 2),
        ("unknown length", tf_keras, 1),
        ("cached", tf_keras, 3),
        ("mixed", keras, 1),
        ("seeded noise", keras, 1),
    ],
)
def test_ordered_data_is_found_exactly(tmp_path, kind, K, together):
    def train():
        model = line(K)
        model.compile(K.optimizers.SGD(0.05), "mse", steps_per_execution=together)
        return fit(job, model, ORDERED[kind](), epochs=4, validation_data=ORDERED[kind]())

    calls = -(-16 // together)
    job = Job(tmp_path, {calls + 4: "notice", 3 * calls + 1: "kill"})
    assert job.calmly(train) == job.run(train)
    assert job.steps == job.calm_steps + 1


def test_a_callback_that_reads_the_shuffled_data_makes_the_fit_run_again(tmp_path):
    def train():
        data = rows().shuffle(16, seed=1).batch(4)
        return fit(job, line(), data, [keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: next(iter(data)))])

    job = Job(tmp_path, {9: "kill"})
    assert job.calmly(train) == job.run(train)
    assert "nothing shows how often it has been read" in job.output


def test_a_fit_that_keeps_losing_more_than_it_gains_gives_up_its_order(tmp_path, monkeypatch, replay):
    def train():
        data = rows().shuffle(16, seed=1).batch(4).map(lambda *batch: _through_python(batch)).repeat()
        fit(job, model := line(), data, steps_per_epoch=20)
        return int(model.optimizer.iterations)

    monkeypatch.setattr(rereading, "FREE_SECONDS", 0)
    job = Job(tmp_path, {21: "kill", 22: "kill", 23: "kill"})
    assert (job.run(train), replay["batches"]) == (60, 2 * 19)
    assert "gives up the seeded order of its data" in job.output


def test_a_save_is_progress_once_training_has_taken_as_long_as_reading_again(tmp_path):
    clock, store = Clock(), Job(tmp_path).store
    run = rereading.Rereading(Versions(store, "call", []), clock)
    clock.now += 60 + 30
    run.add(60)
    run.on_save()
    assert (run.is_gaining, len(store.names())) == (False, 1)
    clock.now += 30
    run.on_save()
    assert (run.is_gaining, store.names()) == (True, [])


def test_a_cache_that_a_killed_process_has_begun_is_made_again(tmp_path):
    for name in ("cache_0.lockfile", "cache_0.data-00000-of-00001.tempstate123"):
        (tmp_path / name).write_text("")
        os.utime(tmp_path / name, (0, 0))
    job = Job(tmp_path)
    wanted = job.calmly(lambda: fit(job, line()))
    assert job.run(lambda: fit(job, line(), rows().batch(4).cache(str(tmp_path / "cache")))) == wanted
