"""A small convolutional net in Keras 3, with an `eval_fn` for the evaluator."""

from __future__ import annotations

import keras
import tensorflow as tf
from tfx import v1 as tfx

from tfx_flock import training

FEATURES = {"pixels": tf.io.FixedLenFeature([8, 8, 1], tf.float32), "digit": tf.io.FixedLenFeature([], tf.int64)}


def dataset(files: list[str], shuffle_buffer: int = 0) -> tf.data.Dataset:
    return training.dataset(files, batch_size=64, features=FEATURES, label="digit", shuffle_buffer=shuffle_buffer)


def build_model() -> keras.Model:
    pixels = keras.Input((8, 8, 1), name="pixels")
    hidden = keras.layers.Conv2D(16, 3, activation="relu")(keras.layers.Rescaling(1 / 16)(pixels))
    hidden = keras.layers.Conv2D(32, 3, activation="relu")(hidden)
    model = keras.Model(
        {"pixels": pixels}, keras.layers.Dense(10, activation="softmax")(keras.layers.Flatten()(hidden))
    )
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def run_fn(fn_args: tfx.components.FnArgs) -> None:
    with training.strategy().scope():
        model = build_model()
    logs = keras.callbacks.TensorBoard(fn_args.model_run_dir, histogram_freq=1)
    model.fit(dataset(fn_args.train_files, shuffle_buffer=2000), epochs=5, callbacks=[logs], verbose=2)
    model.export(fn_args.serving_model_dir)


def eval_fn(fn_args: tfx.components.FnArgs, checkpoint: str) -> dict[str, float]:
    model = build_model()
    model.load_weights(checkpoint)
    return model.evaluate(dataset(fn_args.eval_files), return_dict=True, verbose=2)
