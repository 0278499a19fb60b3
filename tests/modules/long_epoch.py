"""A search in the usual TFX shape: one long epoch over endless, shuffled data."""

import importlib

import keras_tuner
import numpy as np
import tensorflow as tf
from tfx import v1 as tfx
from witness import note

X = np.random.RandomState(0).randn(256, 4).astype("float32")
Y = X @ np.array([[2.0], [-1.0], [0.5], [0.0]], "float32")


def rows(seed):
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(256, seed=seed).repeat().batch(8)


def tuner_fn(fn_args):
    config = fn_args.custom_config
    keras = importlib.import_module(config["keras"])

    class Regressor(keras_tuner.HyperModel):
        def build(self, hp):
            keras.utils.set_random_seed(1)
            hidden = [keras.layers.Dense(8), keras.layers.BatchNormalization(momentum=0.5)]
            hidden += [keras.layers.Dropout(0.1)] if config.get("dropout", True) else []
            model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(hp.Choice("rate", config["rates"])), "mse", metrics=["mae"])
            return model

        def fit(self, hp, model, callbacks, **_):
            steps = []
            counter = keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda batch, logs: steps.append(1),
                on_train_end=lambda _: note(config, "fit", rate=hp["rate"], steps=len(steps)),
            )
            options = {"steps_per_epoch": 243, "callbacks": [*callbacks, counter], "verbose": 0}
            if config.get("scores_afterwards"):
                model.fit(rows(1), **options)
                return {"val_loss": model.evaluate(X, Y, verbose=0)[0]}
            history = model.fit(rows(1), validation_data=rows(2), validation_steps=10, **options)
            weights = [array.tolist() for array in model.get_weights()]
            note(config, "survivor", rate=hp["rate"], history=history.history, weights=weights)
            return history

    kind = keras_tuner.RandomSearch if config.get("is_sampled") else keras_tuner.GridSearch
    tuner = kind(Regressor(), "val_loss", directory=fn_args.working_dir)
    return tfx.components.TunerFnResult(tuner, {})
