"""Tunes and trains a digit classifier with no pipeline. Run it with `python digits.py`."""

import os
import types

import keras
import keras_tuner
from sklearn.datasets import load_digits

import tfx_flock

IMAGES, LABELS = load_digits(return_X_y=True)
DATA = {"x": IMAGES / 16, "y": LABELS, "validation_split": 0.2, "epochs": 5, "verbose": 2}


def build(hp):
    model = keras.Sequential([keras.layers.Dense(hp.Int("units", 16, 128), "relu"), keras.layers.Dense(10, "softmax")])
    optimizer = keras.optimizers.Adam(hp.Float("rate", 1e-3, 1e-1, sampling="log"))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def tuner_fn(fn_args):
    trials = (fn_args.custom_config or {}).get("trials", 8)
    tuner = keras_tuner.RandomSearch(build, "val_accuracy", max_trials=trials, seed=1)
    return types.SimpleNamespace(tuner=tuner, fit_kwargs=DATA)


def run_fn(fn_args):
    model = build(keras_tuner.HyperParameters.from_config(fn_args.hyperparameters))
    model.fit(**DATA)
    os.makedirs(fn_args.serving_model_dir)
    model.save(os.path.join(fn_args.serving_model_dir, "model.keras"))


if __name__ == "__main__":
    tfx_flock.rehearse(tuner_fn, run_fn)
    tuned = tfx_flock.tune(tuner_fn, tune_args={"num_parallel_trials": 2})
    trained = tfx_flock.train(run_fn, hyperparameters=tuned)
    print(f"Best hyperparameters: {tuned.best_hyperparameters.values}")
    print(f"Report:               {tuned.report}")
    print(f"Model:                {trained.model_path}")
    print(f"Validation accuracy:  {trained.metrics['val_accuracy']:.3f}")
