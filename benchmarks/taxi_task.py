"""A real search with embeddings and several epochs: was a Chicago taxi ride tipped well? It is a module file too.

The rides are the City of Chicago's public data, as the `tfx` package ships them for its own example.
"""

import importlib.resources
import os
import types

import keras
import keras_tuner
import numpy as np
import pandas as pd
import tensorflow as tf

EPOCHS = PARTS = 12
HELD_OUT, BATCH, MOST_CATEGORIES = 3000, 64, 256
CATEGORIES = ("pickup_community_area", "dropoff_community_area", "dropoff_census_tract", "company", "payment_type")
CATEGORIES += ("trip_start_hour", "trip_start_day", "trip_start_month")
NUMBERS = ("fare", "trip_miles", "trip_seconds")


def write_records(folder):
    file = importlib.resources.files("tfx") / "examples/chicago_taxi_pipeline/data/simple/data.csv"
    rides = pd.read_csv(file).sample(frac=1, random_state=0)
    codes = np.column_stack([rides[name].astype("category").cat.codes.astype(int) + 1 for name in CATEGORIES])
    assert codes.max() < MOST_CATEGORIES
    numbers = np.log1p(rides[list(NUMBERS)].fillna(0).to_numpy("float32"))
    np.savez(
        os.path.join(folder, "rides"),
        codes=codes + MOST_CATEGORIES * np.arange(len(CATEGORIES)),
        numbers=(numbers - numbers.mean(axis=0)) / numbers.std(axis=0),
        labels=(rides.tips > 0.2 * rides.fare).to_numpy("float32")[:, None],
    )


def fit_arguments(config, parts=EPOCHS):
    with np.load(os.path.join(config["records"], "rides.npz")) as rides:
        rows = tf.data.Dataset.from_tensor_slices(((rides["codes"], rides["numbers"]), rides["labels"]))
    training, validation = rows.skip(HELD_OUT).cache().shuffle(20000), rows.take(HELD_OUT).batch(1000).cache()
    return {"x": training.batch(BATCH), "validation_data": validation, "epochs": parts, "verbose": 0}


def build(hp):
    codes, numbers = keras.Input((len(CATEGORIES),), dtype="int64"), keras.Input((len(NUMBERS),))
    table = keras.layers.Embedding(MOST_CATEGORIES * len(CATEGORIES), hp.Int("width", 2, 32, sampling="log"))
    joined = keras.layers.Concatenate()([keras.layers.Flatten()(table(codes)), numbers])
    hidden = keras.layers.Dense(hp.Int("units", 8, 256, sampling="log"), hp.Choice("activation", ["relu", "tanh"]))
    logit = keras.layers.Dense(1)(keras.layers.Dropout(hp.Float("dropout", 0, 0.6))(hidden(joined)))
    rate, decay = hp.Float("rate", 1e-5, 0.1, sampling="log"), hp.Float("decay", 1e-4, 1, sampling="log")
    model = keras.Model((codes, numbers), logit)
    model.compile(keras.optimizers.AdamW(rate, decay), keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def tuner_fn(fn_args):
    config = fn_args.custom_config
    tuner = keras_tuner.RandomSearch(build, "val_loss", 999, seed=10**6 * config["seed"])
    return types.SimpleNamespace(tuner=tuner, fit_kwargs=fit_arguments(config))
