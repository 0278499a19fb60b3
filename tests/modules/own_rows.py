"""Ways to read files, for which each worker should do a part of the work. Row n is the number n."""

import glob
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from row_counts import BATCH, ROWS, counting_model, from_accessor
from sklearn.model_selection import train_test_split
from witness import note, save_result


class Sum(keras.losses.Loss):
    def call(self, y, predicted):
        return -(y * predicted)[:, 0]


def run_fn(fn_args):
    config, strategy = fn_args.custom_config, tf.distribute.MultiWorkerMirroredStrategy()
    files = sorted(glob.glob(fn_args.train_files[0]))

    def parse(name, record):
        number = tf.io.parse_example(record, {"x": tf.io.FixedLenFeature([], tf.int64)})["x"]
        tf.print("parsed", name, number, summarize=-1)
        return tf.one_hot(number, ROWS), tf.ones_like(number, tf.float32)[..., None]

    def records():
        return tf.data.TFRecordDataset(files, "GZIP")

    interleaved = tf.data.Dataset.list_files(files).interleave(lambda name: tf.data.TFRecordDataset(name, "GZIP"))
    inputs = {
        "files": interleaved.shuffle(ROWS).map(partial(parse, "files")).batch(10),
        "shuffled records": records().take(ROWS).shuffle(ROWS).batch(8).map(partial(parse, "shuffled")),
        "seeded records": records().shuffle(ROWS, seed=1).map(partial(parse, "seeded")).batch(7),
        "accessor": from_accessor(fn_args, fn_args.train_files)["x"],
    }
    uses = {}
    for name, data in inputs.items():
        with strategy.scope():
            model = counting_model(keras)
            model.compile(model.optimizer, Sum(reduction="sum"))
        model.fit(data, steps_per_epoch=ROWS // BATCH if name == "accessor" else None, verbose=0)
        uses[name] = model.get_weights()[0].ravel() / BATCH
    sample = next(iter(tf.data.Dataset.range(999).shuffle(999).batch(9))).numpy().tolist()
    note(config, "draws", split=train_test_split(np.arange(99))[0].tolist(), sample=sample)
    save_result(fn_args, uses)
