"""A real search in the usual TFX shape: one long epoch over endless, shuffled TFRecords. It is a module file too."""

import os
import types

import keras
import keras_tuner
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

STEPS, EPOCHS, PARTS, HELD_OUT = 5400, 1, 27, 400
FEATURES = {"pixels": tf.io.FixedLenFeature([64], tf.float32), "digit": tf.io.FixedLenFeature([1], tf.int64)}


def write_records(folder):
    images, digits = load_digits(return_X_y=True)
    order = np.random.RandomState(0).permutation(len(digits))
    for split, rows in (("eval", order[:HELD_OUT]), ("train", order[HELD_OUT:])):
        with tf.io.TFRecordWriter(os.path.join(folder, split)) as writer:
            for row in rows:
                example = tf.train.Example()
                example.features.feature["pixels"].float_list.value.extend(images[row] / 16)
                example.features.feature["digit"].int64_list.value.append(digits[row])
                writer.write(example.SerializeToString())


def fit_arguments(config, parts=EPOCHS):
    """Peers that can stop only between epochs get the same steps in `parts`."""

    def read(split, size, **options):
        file = os.path.join(config["records"], split)
        return tf.data.experimental.make_batched_features_dataset(file, size, FEATURES, label_key="digit", **options)

    data = {"x": read("train", 8, shuffle_buffer_size=1500), "validation_data": read("eval", 50, shuffle=False)}
    return {
        **data,
        "steps_per_epoch": STEPS // parts,
        "validation_steps": HELD_OUT // 50,
        "epochs": parts,
        "verbose": 0,
    }


def build(hp):
    pixels = keras.Input((64,))
    hidden = keras.layers.Dense(hp.Int("units", 16, 256, sampling="log"), hp.Choice("activation", ["relu", "tanh"]))
    dropped = keras.layers.Dropout(hp.Float("dropout", 0, 0.6))(hidden(pixels))
    model = keras.Model({"pixels": pixels}, keras.layers.Dense(10)(dropped))
    optimizer = keras.optimizers.SGD(hp.Float("rate", 1e-4, 1, sampling="log"), hp.Float("momentum", 0.5, 0.99))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def tuner_fn(fn_args):
    config = fn_args.custom_config
    tuner = keras_tuner.RandomSearch(build, "val_loss", config.get("trials", 999), seed=10**6 * config["seed"])
    return types.SimpleNamespace(tuner=tuner, fit_kwargs=fit_arguments(config))
