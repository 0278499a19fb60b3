"""A search and a training that would each take hours. `custom_config` chooses a mistake."""

import importlib
import os
import types

import keras_tuner
import tensorflow as tf
from witness import note

import tfx_flock


def rows(config):
    dataset = tf.data.Dataset.from_tensors((tf.ones((4, 2)), tf.ones((4, 1)))).repeat(10**8)
    return dataset.cache(os.path.join(config["notes"], "cache"))


class Line(keras_tuner.HyperModel):
    def __init__(self, config):
        super().__init__()
        self.config, self.K = config, importlib.import_module(config.get("keras", "keras"))

    def build(self, hp):
        model = self.K.Sequential([self.K.Input((2,)), self.K.layers.Dense(1)])
        model.compile(self.K.optimizers.SGD(hp.Float("rate", 1e-4, 1e-1, default=0.01)), "mse")
        return model

    def fit(self, hp, model, **kwargs):
        history = model.fit(rows(self.config), validation_data=rows(self.config), verbose=0, **kwargs)
        note(self.config, "fitted", rate=hp["rate"], steps=int(model.optimizer.iterations.numpy()))
        return history


def tuner_fn(fn_args):
    config = fn_args.custom_config
    tuner = keras_tuner.Hyperband(Line(config), config.get("objective", "val_loss"), max_epochs=50)
    return types.SimpleNamespace(tuner=tuner, fit_kwargs={})


def run_fn(fn_args):
    config = fn_args.custom_config
    tf.config.threading.set_inter_op_parallelism_threads(2)  # As only a process that has run no op may.
    if config.get("needs_steps"):
        note(config, "given", steps=fn_args.train_steps)
        assert fn_args.train_steps > 1000, "The warm-up is longer than the training."
    line = Line(config)
    hp = keras_tuner.HyperParameters.from_config(fn_args.hyperparameters)
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        model = tfx_flock.load_best_model(fn_args.tuner_results, line) if config.get("loads") else line.build(hp)
    line.fit(hp, model, epochs=100, validation_freq=10)
    folder = fn_args.model_run_dir if config.get("wrong_path") else fn_args.serving_model_dir
    os.makedirs(folder, exist_ok=True)
    model.save(os.path.join(folder, "model.keras"))
