"""A `tuner_fn` that splits its rows with no seed, and writes its training rows to its own folder."""

import os

import keras
import keras_tuner
import numpy as np
import tensorflow as tf
from drawn_training import X, Y
from sklearn.model_selection import train_test_split
from tfx.components.tuner.component import TunerFnResult
from witness import note


def tuner_fn(fn_args):
    config = fn_args.custom_config

    class Noting(keras_tuner.HyperModel):
        def build(self, hp):
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(hp.Float("rate", 0.01, 0.1)), "mse")
            return model

        def fit(self, hp, model, **arguments):
            note(config, "trial", weights=str(model.get_weights()))
            return model.fit(**arguments)

    own = np.random.RandomState() if config.get("own_generator") else None
    x, held_out, y, labels = train_test_split(X, Y, random_state=own)
    note(config, "split", held_out=held_out.tolist())
    tf.io.write_file(file := os.path.join(fn_args.working_dir, "rows"), tf.io.serialize_tensor(np.hstack([x, y])))
    rows = tf.data.Dataset.from_tensors(file).map(lambda name: tf.io.parse_tensor(tf.io.read_file(name), tf.float32))
    rows = rows.map(lambda each: tuple(tf.split(tf.reshape(each, [-1, 4]), [3, 1], 1)))
    tuner = keras_tuner.RandomSearch(Noting(), "val_loss", max_trials=4, directory=fn_args.working_dir)
    return TunerFnResult(tuner, {"x": rows, "validation_data": (held_out, labels), "verbose": 0})
