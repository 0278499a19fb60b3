"""Trains small models in one process, each in a combination of the ways in which people write Keras code.

`custom_config["cases"]` names a choice from each table below, for each model. Some choices are mistakes.
"""

import importlib
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor

import keras_tuner
import numpy as np
import optuna
import pandas as pd
import tensorflow as tf
from tfx import v1 as tfx
from witness import note, save_result

_RANDOM = np.random.RandomState(0)
X = _RANDOM.randn(40, 3).astype("float32")
Y = (X @ [[1.0], [-2.0], [0.5]] + _RANDOM.randn(40, 1)).astype("float32")


def shrunk(x):
    if tf.reduce_max(tf.abs(x)) > 1:
        x = x / 2
    return x


def with_if(K, function):
    """tf_keras converts a Python `if` by itself. In Keras 3 it takes a decorator, which one layer here forgets."""
    return tf.function(function) if K.__name__ == "keras" else function


def adapted(K):
    layer = K.layers.Normalization()
    layer.adapt(X)
    return layer


def branching_layer(K):
    class Branching(K.layers.Layer):
        def call(self, inputs):
            return shrunk(inputs)

    return Branching()


LAYERS = {
    "dropout": lambda K: [K.layers.Dense(4), K.layers.Dropout(0.3)],
    "noise and batch norm": lambda K: [K.layers.GaussianNoise(0.1), K.layers.BatchNormalization()],
    "adapted": lambda K: [adapted(K)],
    "layer with an if": lambda K: [K.layers.Dense(4), branching_layer(K)],
    "activation with an if": lambda K: [K.layers.Dense(4, activation=with_if(K, shrunk))],
    "constraint with an if": lambda K: [K.layers.Dense(4, kernel_constraint=ball(K))],
    "spectral norm": lambda K: [K.layers.SpectralNormalization(K.layers.Dense(4))],
    "penalties": lambda K: [K.layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")],
}


def ball(K):
    class Ball(K.constraints.Constraint):
        def __call__(self, weights):
            return with_if(K, shrunk)(tf.identity(weights))

    return Ball()


def rate_at(step):
    if step < 4:
        return 0.01 * (step + 1)
    return 0.05 / tf.sqrt(step)


def warm_up(K):
    class WarmUp(K.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return with_if(K, rate_at)(tf.cast(step, tf.float32))

        def get_config(self):
            return {}

    return K.optimizers.Adam(WarmUp())


OPTIMIZERS = {
    "by name": lambda K: "rmsprop",
    "momentum": lambda K: K.optimizers.SGD(0.02, momentum=0.5, global_clipnorm=1.0),
    "schedule with an if": warm_up,
    "moving average": lambda K: K.optimizers.AdamW(0.02, use_ema=True),
    "loss scale": lambda K: K.mixed_precision.LossScaleOptimizer(K.optimizers.SGD(0.02), dynamic_growth_steps=3),
    "this Keras's own": lambda K: (
        K.optimizers.SGD(0.02, gradient_accumulation_steps=2) if K.__name__ == "keras" else K.optimizers.legacy.Adam()
    ),
}


def functional(K, layers, kind=None):
    hidden = given = K.Input((3,))
    for layer in layers:
        hidden = layer(hidden)
    return (kind or K.Model)(given, hidden)


def subclassed(K, layers):
    class Stack(K.Model):
        def __init__(self):
            super().__init__()
            self.stack = layers

        def call(self, inputs, training=False):
            for layer in self.stack:
                inputs = layer(inputs)
            return inputs

    (model := Stack())(X[:1])
    return model


def noised(x):
    if tf.random.uniform([]) > 0.5:
        x = x + tf.random.normal(tf.shape(x), stddev=0.1)
    return x


def noisy_step(K, layers):
    class Noisy(K.Model):
        def train_step(self, data):
            x, *rest = data
            return super().train_step((with_if(K, noised)(x), *rest))

    return functional(K, layers, Noisy)


def own_fit(K, layers):
    class Patient(K.Model):
        def fit(self, *args, **kwargs):
            history = super().fit(*args, **kwargs)
            history.history["fits"] = [1]
            return history

    return functional(K, layers, Patient)


MODELS = {
    "sequential": lambda K, layers: K.Sequential(layers),
    "functional": functional,
    "subclassed": subclassed,
    "step with noise": noisy_step,
    "own fit": own_fit,
}


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def endless():
    """Training and validation draw their orders from it in turn, so reading ahead would leave them to chance."""
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return rows().shuffle(40).repeat().batch(4).with_options(options)


def generator(random):
    while True:
        yield X[(chosen := random.choice(40, 4))], Y[chosen]


def sequence(K):
    class Batches(K.utils.Sequence):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            return X[4 * index :][:4], Y[4 * index :][:4]

    return {"x": Batches(), "shuffle": False}


INPUTS = {
    "arrays with a split": lambda K: {"x": X, "y": Y, "batch_size": 3, "validation_split": 0.2},
    "a frame with weights": lambda K: {"x": pd.DataFrame(X), "y": Y, "sample_weight": np.abs(Y[:, 0]), "batch_size": 4},
    "shuffled": lambda K: {"x": rows().shuffle(40).batch(4), "validation_data": rows().shuffle(40).take(8).batch(4)},
    "unknown length": lambda K: {"x": rows().filter(lambda x, _: x[0] > -1).batch(4), "validation_data": (X, Y)},
    "endless": lambda K: {
        **dict.fromkeys(("x", "validation_data"), endless()),
        **{"steps_per_epoch": 27, "validation_steps": 2},
    },
    "runs out": lambda K: {"x": rows().batch(4), "steps_per_epoch": 7},
    "generator": lambda K: {"x": generator(np.random.RandomState(1)), "steps_per_epoch": 5},
    "sequence": sequence,
}


def at_epoch_end(K, act):
    class Acting(K.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["acted"] = float(act(self.model, epoch) or 0)

    return [Acting()]


def stops_inside_an_epoch(K):
    class Stopping(K.callbacks.Callback):
        steps = 0

        def on_train_batch_end(self, batch, logs=None):
            self.steps += 1
            self.model.stop_training = self.steps == 12

    return [Stopping()]


def own_backup(K):
    class Backup(K.callbacks.BackupAndRestore):
        def on_epoch_end(self, epoch, logs=None):
            logs["backed up"] = 1.0

    return [Backup(tempfile.mkdtemp())]


def compile_again(model, _epoch):
    model.compile("sgd", "mae")
    model.make_train_function()


def plain(K):
    model = K.Sequential([K.Input((3,)), K.layers.Dense(1, kernel_initializer="zeros")])
    model.compile("sgd", "mse")
    return model


CALLBACKS = {
    "none": lambda K: [],
    "stopping and plateau": lambda K: [
        K.callbacks.EarlyStopping("loss", min_delta=0.5, patience=1, restore_best_weights=True),
        K.callbacks.ReduceLROnPlateau("loss", min_delta=0.5, patience=0),
    ],
    "backup": lambda K: [K.callbacks.BackupAndRestore(tempfile.mkdtemp())],
    "own backup": own_backup,
    "stops inside an epoch": stops_inside_an_epoch,
    "draws": lambda K: at_epoch_end(K, lambda *_: np.random.rand() + tf.random.uniform([])),
    "evaluates": lambda K: at_epoch_end(K, lambda model, _: model.evaluate(X, Y, verbose=0)[0]),
    "compiles": lambda K: at_epoch_end(K, compile_again),
    "fits another": lambda K: at_epoch_end(K, lambda *_: plain(K).fit(X, Y, verbose=0).history["loss"][0]),
    "raises": lambda K: at_epoch_end(K, lambda _, epoch: [0][epoch]),
}


def beside_another(K, train):
    other = plain(K)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.submit(train, epochs=2), threads.submit(other.fit, rows().batch(8), epochs=3, verbose=0)
        return [first.result(), second.result()]


CALLS = {
    "once": lambda K, train: [train(epochs=3)],
    "one epoch": lambda K, train: [train()],
    "in a loop": lambda K, train: [train() for _ in range(2)],
    "carried on": lambda K, train: [train(epochs=np.int64(1)), train(initial_epoch=1, epochs=2), train(epochs=0)],
    "in two threads": beside_another,
    "misspelt": lambda K, train: [train(), train(epoch=2)],
}
EXECUTIONS = {
    "graph": {},
    "eager": {"run_eagerly": True},
    "three steps at a time": {"steps_per_execution": 3},
    "compiled": {"jit_compile": True},
    "mirrored": {},
}
CHOICES = {
    "model": list(MODELS),
    "layers": list(LAYERS),
    "optimizer": list(OPTIMIZERS),
    "input": list(INPUTS),
    "callbacks": list(CALLBACKS),
    "call": list(CALLS),
    "execution": ["graph", *EXECUTIONS],
}


def outcome(K, case):
    """The weights and the histories. After an error, the weights by then and the error."""
    K.backend.clear_session()
    K.utils.set_random_seed(3)
    result, model = {}, None
    try:
        with (
            tf.distribute.MirroredStrategy() if case["execution"] == "mirrored" else tf.distribute.get_strategy()
        ).scope():
            model = MODELS[case["model"]](K, [*LAYERS[case["layers"]](K), K.layers.Dense(1)])
            model.compile(OPTIMIZERS[case["optimizer"]](K), "mse", metrics=["mae"], **EXECUTIONS[case["execution"]])
        data, callbacks = INPUTS[case["input"]](K), CALLBACKS[case["callbacks"]](K)

        def train(**more):
            # How far Keras has read ahead in a generator is a matter of chance, so each fit gets its own.
            own = INPUTS["generator"](K) if case["input"] == "generator" else data
            return model.fit(**own, **more, callbacks=callbacks, verbose=0)

        histories = CALLS[case["call"]](K, train)
        result["histories"] = [{name: np.ravel(each).tolist() for name, each in h.history.items()} for h in histories]
    except Exception as error:
        # A graph's error quotes the stack, and the numbers of objects and ops.
        result["error"] = [type(error).__name__, re.sub(r"\d+|0x\w+", "", str(error).strip().partition("\n")[0])]
    weights = model.get_weights() if model is not None and model.built else []
    return {**result, "weights": [np.ravel(weight).tolist() for weight in weights]}


def run_fn(fn_args):
    config = fn_args.custom_config
    save_result(fn_args, [outcome(importlib.import_module(config["keras"]), case) for case in config["cases"]])


def never_prunes():
    return optuna.pruners.NopPruner()


def tuner_fn(fn_args):
    config = fn_args.custom_config

    class Styles(keras_tuner.GridSearch):
        def run_trial(self, trial):
            case = config["cases"][trial.hyperparameters.Int("case", 0, len(config["cases"]) - 1, step=1)]
            note(config, "outcome", result=(result := outcome(importlib.import_module(config["keras"]), case)))
            return {"val_loss": float(np.nan_to_num(sum(map(sum, result["weights"]))))}

    return tfx.components.TunerFnResult(
        Styles(objective="val_loss", max_trials=len(config["cases"]), directory=fn_args.working_dir), {}
    )
