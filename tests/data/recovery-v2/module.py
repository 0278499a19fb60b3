"""The checkpoints beside this file belong to its exact text, so never edit it. It fails at the epoch in `fail-at`."""

import json
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

X = np.linspace(-1, 1, 48, dtype="float32").reshape(24, 2)
Y = X @ np.array([[2.0], [-1.0]], "float32")


def train(K, notes):
    class Counting(K.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.losses = []

        def on_epoch_end(self, epoch, logs=None):
            self.losses.append(logs["loss"])
            with open(notes / "epochs", "a") as file:
                file.write(".")

        def on_epoch_begin(self, epoch, logs=None):
            if (notes / "fail-at").exists() and (notes / "fail-at").read_text() == f"{K.__name__} {epoch}":
                raise ZeroDivisionError

    K.utils.set_random_seed(1)
    (scale := K.layers.Normalization()).adapt(X)
    model, counting = K.Sequential([K.Input((2,)), scale, K.layers.Dropout(0.2), K.layers.Dense(1)]), Counting()
    model.compile(K.optimizers.Adam(0.05), "mse")
    rows = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(24).batch(8)
    callbacks = [counting, K.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9)]
    history = model.fit(rows, epochs=5, callbacks=callbacks, verbose=0)
    return [history.history["loss"], counting.losses, [weight.numpy().tolist() for weight in model.trainable_weights]]


def run_fn(fn_args):
    results = [train(K, Path(fn_args.custom_config["notes"])) for K in (tf_keras, keras)]
    Path(fn_args.serving_model_dir).mkdir(parents=True, exist_ok=True)
    Path(fn_args.serving_model_dir, "result.json").write_text(json.dumps(results))
