"""The work that we and our peers are given. It is also the module file of our Tuner and Trainer."""

import atexit
import json
import os
import random
import time
import types

import keras
import keras_tuner
import numpy as np
import psutil
import tensorflow as tf
from sklearn.datasets import load_digits


def dump(config, kind, **fields):
    with open(os.path.join(config["notes"], f"{kind}.jsonl"), "a") as file:
        file.write(json.dumps({"pid": os.getpid(), **fields}) + "\n")


class Meter:
    """One worker's trials, and its CPU time from the first of them."""

    def __init__(self, config):
        self.config, self.spans, self.cpu = config, [], None

    def trial(self, number):
        self.cpu = self.cpu or time.process_time()
        began = time.time()
        if self.config.get("announce"):
            dump(self.config, "announced", time=began)
        if seconds := self.config.get("seconds"):
            time.sleep(random.Random(number).uniform(*seconds))
        self.spans.append((began, time.time()))

    def close(self):
        dump(self.config, "worker", spans=self.spans, cpu=time.process_time() - (self.cpu or time.process_time()))


def objective(x, y, z):
    return (x - 0.3) ** 2 + abs(y - 0.6) + z / 100


class SleepingTuner(keras_tuner.Tuner):
    def run_trial(self, trial, verbose=0):
        self.meter.trial(int(trial.trial_id))
        return objective(*(trial.hyperparameters[name] for name in "xyz"))


def sleeping_tuner(config, directory):
    hp, oracles = keras_tuner.HyperParameters(), keras_tuner.oracles
    is_grid = config["oracle"] == "grid"
    for name in "xy":
        hp.Choice(name, [0.0, 1.0]) if is_grid else hp.Float(name, 0, 1)
    hp.Int("z", 1, config["trials"] // 4 if is_grid else 10)
    kind = {
        "grid": oracles.GridSearchOracle,
        "random": oracles.RandomSearchOracle,
        "bayesian": oracles.BayesianOptimizationOracle,
    }
    options = {"hyperparameters": hp, "seed": 1, "tune_new_entries": not config.get("fixed_space")}
    oracle = kind[config["oracle"]](
        keras_tuner.Objective("loss", "min"), None if is_grid else config["trials"], **options
    )
    tuner = SleepingTuner(oracle, directory=directory)
    tuner.meter = Meter(config)
    return tuner


def digits_tuner(config, directory):
    images, digits = load_digits(return_X_y=True)
    order = np.random.RandomState(0).permutation(len(digits))
    images, digits = (images[order] / 16).astype("float32"), digits[order]

    def build(hp):
        activation, dropout = hp.Choice("activation", ["relu", "tanh"]), hp.Float("dropout", 0, 0.6)
        units, layers = hp.Int("units", 16, 256, sampling="log"), [keras.Input((64,))]
        keras.utils.set_random_seed(1)
        layers += [keras.layers.Dense(units, activation), keras.layers.Dropout(dropout), keras.layers.Dense(10)]
        model = keras.Sequential(layers)
        rate, momentum = hp.Float("rate", 1e-4, 1, sampling="log"), hp.Float("momentum", 0.5, 0.99)
        model.compile(
            keras.optimizers.SGD(rate, momentum), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        )
        return model

    tuner = keras_tuner.RandomSearch(
        build, "val_loss", config["trials"], seed=config["seed"] * 1000, directory=directory
    )
    rows = tf.data.Dataset.from_tensor_slices((images, digits))
    data = {"x": rows.skip(397).batch(200).cache(), "validation_data": rows.take(397).batch(397).cache()}
    return tuner, {**data, "epochs": config["epochs"], "verbose": 0}


def make(config, directory):
    return (
        digits_tuner(config, directory) if config.get("digits") else (sleeping_tuner(config, directory), {"verbose": 0})
    )


def tuner_fn(fn_args):
    config = fn_args.custom_config
    tuner, fit_kwargs = make(config, fn_args.working_dir)
    if "/chief-" in fn_args.working_dir:
        process = psutil.Process()
        cpu, memory = time.process_time(), process.memory_info().rss
        atexit.register(
            lambda: dump(config, "chief", cpu=time.process_time() - cpu, memory=process.memory_info().rss - memory)
        )
    elif not config.get("digits"):
        atexit.register(tuner.meter.close)
    return types.SimpleNamespace(tuner=tuner, fit_kwargs=fit_kwargs)


def run_fn(fn_args):
    Meter(fn_args.custom_config).trial(0)
