"""Which work each worker is spared, for the ways in which users read their data."""

import random
import types

import keras
import pytest
import tensorflow as tf

from tfx_flock.frameworks.tensorflow import dataset_ops
from tfx_flock.frameworks.tensorflow.data_parallel import planning

Dataset = tf.data.Dataset
TWINS = types.SimpleNamespace(
    size=2, rank=0, devices=1, all_gather=lambda _, own: [own, own], broadcast=lambda _, make: make()
)
FEATURES = {"x": tf.io.FixedLenFeature([1], tf.int64), "words": tf.io.VarLenFeature(tf.string)}


def parse(records):
    return tf.io.parse_example(records, FEATURES)


def examples(files):
    return tf.data.TFRecordDataset(files, "GZIP")


def as_the_accessor(files):
    return tf.data.experimental.make_batched_features_dataset(
        files, 8, FEATURES, reader=lambda name: tf.data.TFRecordDataset(name, compression_type="GZIP")
    )


def augmented(_files):
    flip = keras.layers.RandomFlip()
    images = Dataset.range(64).shuffle(64).map(lambda n: (tf.random.uniform([4, 4, 3]), n))
    return images.batch(8).map(lambda x, y: (flip(x), y))


@pytest.mark.parametrize(
    ("make", "division"),
    [
        (as_the_accessor, "OwnFiles"),
        (lambda files: examples(files).shuffle(9).batch(8).map(parse), "OwnFiles"),
        (lambda files: as_the_accessor(files[:1]), "OwnBatches"),
        (augmented, "OwnBatches"),
        (lambda files: examples(files).shuffle(9, seed=1).map(lambda each: parse(each)["x"]).batch(8), "OwnRows"),
        (lambda files: examples(files).shuffle(9).batch(8).map(lambda rows: tf.concat([rows, rows], 0)), None),
        (lambda _: Dataset.range(64).shuffle(9).batch(8).map(lambda rows: rows - tf.reduce_min(rows)), None),
        (lambda _: Dataset.range(64).shuffle(9).map(tf.range).padded_batch(8), None),
        (lambda _: Dataset.range(64).shuffle(9).batch(10**6).map(tf.square), None),
    ],
)
def test_the_division(tmp_path, make, division):
    files = [str(tmp_path / name) for name in "ab"]
    for file in files:
        with tf.io.TFRecordWriter(file, "GZIP") as writer:
            for number in range(32):
                example = tf.train.Example()
                example.features.feature["x"].int64_list.value.append(number)
                example.features.feature["words"].bytes_list.value.extend([b"word"] * (number % 3))
                writer.write(example.SerializeToString(deterministic=True))
    with dataset_ops.install(random.Random(0)):
        plan = planning.choose(TWINS, make(files))
    assert (plan and type(plan[0]).__name__) == division
