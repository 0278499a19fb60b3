"""Ways in which people write training, with faults at given steps. `custom_config["style"]` names a function here.

`custom_config["faults"]` lists `[step, signal, victim]`. Steps are counted over all restarts, so each strikes once.
"""

import collections
import csv
import dataclasses
import importlib
import json
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import keras_tuner
import numpy as np
import tensorflow as tf
from tfx import v1 as tfx
from witness import note, replica_pid, save_result

RANDOM = np.random.RandomState(0)
X = RANDOM.randn(44, 3).astype("float32")
Y = (X @ [[1.0], [-2.0], [0.5]] + RANDOM.randn(44, 1)).astype("float32")
VALIDATION = (X[:12], -Y[:12] / 4 + 1)


class Setting:
    """What a style has to work with."""

    def __init__(self, config, strategy):
        self.config, self.strategy, self.K = config, strategy, importlib.import_module(config["keras"])
        task = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {})
        self.name = "worker" if task.get("type") == "worker" else "chief"
        self.shared, self.private = Path(config["notes"]), Path(tempfile.mkdtemp())
        if not config["style"].startswith("unseeded"):
            self.K.utils.set_random_seed(3)
        note(config, "process", role=self.name)

    def step(self):
        with open(self.shared / f"steps-of-{self.name}", "ab") as file:
            file.write(b".")
            count = file.tell()
        time.sleep(self.config.get("seconds", 0))
        for at, name, victim in self.config.get("faults", ()):
            if at == count and victim.startswith(self.name):
                os.kill(replica_pid() if victim.endswith("replica") else os.getpid(), getattr(signal, name))
                time.sleep(0.3)

    def fit(self, model, *data, callbacks=(), **options):
        counter = self.K.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: self.step())
        history = model.fit(*data, callbacks=[*callbacks, counter], verbose=0, **options)
        return {**history.history, "epochs": history.epoch, "weights": weights(model)}

    def model(self, optimizer="adam", dropout=0.3, **options):
        layers = self.K.layers
        with self.strategy.scope():
            hidden = [layers.Dense(4), layers.BatchNormalization(), *([layers.Dropout(dropout)] if dropout else [])]
            model = self.K.Sequential([self.K.Input((3,)), *hidden, layers.Dense(1)])
            model.compile(optimizer() if callable(optimizer) else optimizer, "mse", metrics=["mae"], **options)
        return model


def weights(model):
    return np.concatenate([np.ravel(weight.numpy()) for weight in model.trainable_weights])


def rows(x=X, y=Y):
    return tf.data.Dataset.from_tensor_slices((x, y))


def one_long_epoch(s):
    """As TFX's own modules train."""
    K = s.K
    s.strategy = s.strategy if "TF_CONFIG" in os.environ else tf.distribute.MirroredStrategy()
    model = s.model(lambda: K.optimizers.Adam(K.optimizers.schedules.CosineDecay(0.05, 30)))
    data = rows().shuffle(20).repeat().batch(8)
    return s.fit(model, data, steps_per_epoch=30, validation_data=rows().repeat().batch(8), validation_steps=2)


def callbacks_with_state(s):
    K = s.K

    class Averaging(K.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.total, self.losses = None, collections.defaultdict(list)

        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch

        def on_train_batch_end(self, batch, logs=None):
            self.losses[self.epoch].append(float(logs["loss"]) + np.random.rand())

        def on_epoch_end(self, epoch, logs=None):
            self.total = weights(self.model) + (0 if self.total is None else self.total)

    model, averaging, best = s.model(lambda: K.optimizers.SGD(0.01, momentum=0.5)), Averaging(), "best.weights.h5"
    callbacks = [
        K.callbacks.EarlyStopping(patience=4, min_delta=0.05, restore_best_weights=True),
        K.callbacks.ReduceLROnPlateau(factor=0.7, patience=2),
        K.callbacks.LearningRateScheduler(lambda _, rate: float(rate * 0.9)),
        K.callbacks.CSVLogger(str(s.private / "log.csv")),
        K.callbacks.TensorBoard(str(s.private / "logs"), write_graph=False),
        averaging,
    ]
    if s.strategy.num_replicas_in_sync == 1:
        options = {"save_best_only": True, "save_weights_only": True}
        callbacks += [
            K.callbacks.ModelCheckpoint(str(s.private / name), **options) for name in (best, "{epoch}" + best)
        ]
    result = s.fit(model, X, Y, batch_size=8, epochs=12, validation_data=VALIDATION, callbacks=callbacks)
    if s.strategy.num_replicas_in_sync == 1:
        model.load_weights(s.private / best)
    files = s.private.glob("logs/validation/*")
    events = (event for file in files for event in tf.compat.v1.train.summary_iterator(str(file)))
    return {
        **result,
        "best": weights(model),
        "numbered": sorted(int(file.name.removesuffix(best)) for file in s.private.glob(f"?*{best}")),
        "csv": [float(row["val_loss"]) for row in csv.DictReader((s.private / "log.csv").read_text().splitlines())],
        "events": sorted(event.step for event in events for value in event.summary.value if value.tag == "epoch_loss"),
        "total": averaging.total,
        "losses": [loss for losses in averaging.losses.values() for loss in losses],
    }


def data_of_unknown_length(s):
    data = rows().filter(lambda x, _: x[0] > -1).shuffle(50).batch(8).prefetch(2)
    model = s.model(lambda: s.K.optimizers.SGD(0.05, momentum=0.5))
    return s.fit(model, data, epochs=6, validation_data=rows(*VALIDATION).batch(5), validation_freq=2)


def python_data(s):
    class Batches(s.K.utils.Sequence):
        order = np.arange(40)

        def __len__(self):
            return 5

        def __getitem__(self, number):
            return X[self.order[8 * number :][:8]], Y[self.order[8 * number :][:8]]

        def on_epoch_end(self):
            self.order = np.roll(self.order, 3)

    def endless(random):
        while True:
            yield X[(chosen := random.choice(44, 8))], Y[chosen]

    first = s.fit(model := s.model(), Batches(), epochs=3, shuffle=False)
    return {"first": first["loss"], **s.fit(model, endless(np.random.RandomState(1)), steps_per_epoch=5, epochs=3)}


def own_step(s):
    K = s.K

    optimizers = K.optimizers.legacy if K.__name__ == "tf_keras" else K.optimizers

    class Scale(tf.Module):
        def __init__(self):
            self.factor = tf.Variable(0.5)

    class Noisy(K.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.scale = K.layers.Dense(1), Scale()

        def call(self, features):
            return self.dense(features["x"]) * self.scale.factor

        def train_step(self, data):
            x, y = data[0]["x"], data[1]
            noise = tf.random.normal(tf.shape(x)) + tf.cast(tf.random.uniform([], 0, 3, tf.int32), tf.float32)
            with tf.GradientTape() as tape:
                loss = K.losses.MeanSquaredError()(y, self({"x": x + noise / 4}))
            gradients, extra = tape.gradient(loss, [self.dense.trainable_weights, self.scale.factor])
            self.optimizer.apply_gradients(zip(gradients, self.dense.trainable_weights, strict=True))
            outside.apply_gradients([(extra, self.scale.factor)])
            return {"last": loss}

    with s.strategy.scope():
        model, outside = Noisy(), optimizers.Adam(0.02)
        model.compile(optimizers.RMSprop(0.02))
        model({"x": X[:1]})
    return {
        **s.fit(model, rows({"x": X}).batch(7, drop_remainder=True), epochs=5),
        "factor": model.scale.factor.numpy(),
    }


def scaled_and_averaged(s):
    K = s.K

    def optimizer():
        return K.mixed_precision.LossScaleOptimizer(K.optimizers.AdamW(0.05, use_ema=True), dynamic_growth_steps=7)

    return s.fit(s.model(optimizer, steps_per_execution=2), rows().shuffle(44).batch(5), epochs=6)


def phases_and_models(s):
    """The teacher's fit is skipped once its weights are on disk."""
    teacher, student, file = s.model(), s.model(), s.shared / f"teacher-of-{s.name}.npz"
    data = rows().batch(8)
    if file.exists():
        teacher.set_weights(list(np.load(file).values()))
    else:
        s.fit(teacher, data, epochs=2)
        np.savez(file, *teacher.get_weights())
    taught = rows(y=teacher(X).numpy()).batch(8)
    student.layers[0].trainable = False
    histories = []
    for rate in (0.05, 0.01):
        with s.strategy.scope():
            student.compile(s.K.optimizers.Adam(rate), "mse")
        histories += s.fit(student, taught, epochs=2)["loss"]
        student.layers[0].trainable = True
    return {"loss": histories, "weights": weights(student)}


def folds_that_are_skipped_once_done(s):
    for fold in range(3):
        if not (file := s.shared / f"fold-{fold}-of-{s.name}.npy").exists():
            s.K.utils.set_random_seed(1)
            data = rows().enumerate().filter(lambda n, _, fold=fold: n % 3 != fold).map(lambda _, row: row)
            np.save(file, s.fit(s.model(), data.repeat().batch(8), steps_per_epoch=5, epochs=2)["weights"])
    return {"weights": [np.load(s.shared / f"fold-{fold}-of-{s.name}.npy") for fold in range(3)]}


def fit_again_and_again(s):
    model, data, scores = s.model(), rows().shuffle(44).batch(8), []
    while len(scores) < 5:
        s.fit(model, data)
        scores.append(model.evaluate(*VALIDATION, verbose=0))
    return {"scores": scores, "weights": weights(model)}


def loop_around_fit(s):
    from tfx_flock import training

    model = s.model(dropout=0)
    for epoch in range(training.restore_checkpoint(model), 5):
        np.save(s.shared / f"loss-{epoch}-of-{s.name}.npy", s.fit(model, rows().batch(8))["loss"])
        training.save_checkpoint(model, epoch + 1)
    losses = [np.load(s.shared / f"loss-{epoch}-of-{s.name}.npy") for epoch in range(5)]
    return {"weights": weights(model), "loss": losses, "steps": model.optimizer.iterations.numpy()}


def two_custom_loops(s):
    from tfx_flock import training

    with s.strategy.scope():
        model = s.K.Sequential([s.K.Input((3,)), s.K.layers.Dense(2), s.K.layers.Dense(1)])
        seen = tf.Variable(0.0, aggregation=tf.VariableAggregation.SUM)
    for rate in (0.1, 0.01):
        with s.strategy.scope():
            optimizer = s.K.optimizers.Adam(rate)

        def on_replica(x, y, optimizer=optimizer):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((model(x) - y) ** 2) / 8
            optimizer.apply_gradients(
                zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True)
            )
            seen.assign_add(loss)

        step = tf.function(lambda batch, on_replica=on_replica: s.strategy.run(on_replica, args=batch))
        for epoch in range(training.restore_checkpoint(model), 3):
            for batch in s.strategy.experimental_distribute_dataset(rows().take(40).batch(8)):
                step(batch)
                s.step()
            training.save_checkpoint(model, epoch + 1)
    return {"weights": weights(model), "seen": seen.numpy()}


def configurations_that_are_skipped_once_done(s):
    @dataclasses.dataclass
    class Run:
        name: str
        rate: float

    def train(run):
        s.K.utils.set_random_seed(1)
        return s.fit(s.model(lambda: s.K.optimizers.SGD(run.rate)), rows().batch(8), epochs=2)["weights"]

    runs = [Run("slow", 0.01), Run("fair", 0.03), Run("fast", 0.1)]
    while todo := [run for run in runs if not (s.shared / f"{run.name}-{s.name}.npy").exists()]:
        np.save(s.shared / f"{todo[0].name}-{s.name}.npy", train(todo[0]))
    return {"weights": [np.load(s.shared / f"{run.name}-{s.name}.npy") for run in runs]}


def cached_in_a_file(s):
    data = rows().map(lambda x, y: (2 * x, y)).cache(str(s.shared / f"cache-of-{s.name}")).shuffle(44).batch(4)
    return s.fit(s.model(), data, epochs=3)


def callbacks_that_steer_the_step(s):
    def anneal(epoch, logs):
        nonlocal best
        best = min(best, logs["loss"])
        weight.assign(1 / (1 + best) + random.random())

    best, weight, model = 99.0, tf.Variable(1.0), s.model()
    with s.strategy.scope():
        model.compile("sgd", lambda y, found: weight * (y - found) ** 2)
    annealing = s.K.callbacks.LambdaCallback(on_epoch_end=anneal)
    return {**s.fit(model, rows().batch(8), epochs=5, callbacks=[annealing]), "best": best}


def search_and_then_fit(s):
    def build(hp):
        s.K.utils.set_random_seed(1)
        return s.model(lambda: s.K.optimizers.Adam(hp.Choice("rate", [0.001, 0.1])), dropout=0)

    class Tuner(keras_tuner.GridSearch):
        def run_trial(self, trial):
            return s.fit(build(trial.hyperparameters), rows().batch(8), epochs=2)["loss"][-1]

    (space := keras_tuner.HyperParameters()).Choice("rate", [0.001, 0.1])
    tuner = Tuner(hyperparameters=space, directory=s.private, overwrite=True)
    tuner.search()
    result = s.fit(build(tuner.get_best_hyperparameters()[0]), rows().batch(8), epochs=2)
    return {**result, "scores": [trial.score for trial in tuner.oracle.get_best_trials(2)]}


def scored_again(s, model, data, **options):
    """No two runs with no seed are alike, but each must publish the model that its history describes."""
    history = s.fit(model, data, epochs=5, validation_data=(X, Y), **options)
    score = model.evaluate(X, Y, verbose=0, return_dict=True)["loss"]
    is_true = np.isclose(score, history["val_loss"][-1], rtol=1e-5)
    return {"is_true": is_true, "epochs": history["epochs"], "steps": model.optimizer.iterations.numpy()}


def unseeded_order(s):
    return scored_again(s, s.model(), rows().shuffle(44).repeat().batch(8).prefetch(2), steps_per_epoch=6)


def unseeded_constants(s):
    class Projection(s.K.layers.Layer):
        def __init__(self):
            super().__init__()
            self.matrix = tf.random.normal((3, 8)) + np.random.default_rng().normal(size=(3, 8))

        def call(self, x):
            return tf.tanh(x @ self.matrix)

    with s.strategy.scope():
        model = s.K.Sequential([s.K.Input((3,)), Projection(), s.K.layers.Dense(1)])
        model.compile(s.K.optimizers.Adam(0.05), "mse")
    return scored_again(s, model, rows().shuffle(44).batch(8))


def run_fn(fn_args):
    config = fn_args.custom_config
    has_peers = "TF_CONFIG" in os.environ
    setting = Setting(
        config, tf.distribute.MultiWorkerMirroredStrategy() if has_peers else tf.distribute.get_strategy()
    )
    result = globals()[config["style"]](setting)
    save_result(fn_args, "half-written")
    setting.step()  # A fault here is one during the export.
    save_result(fn_args, result)


def tuner_fn(fn_args):
    config = fn_args.custom_config

    class Tuner(keras_tuner.GridSearch):
        def run_trial(self, trial):
            trial.hyperparameters.Fixed("only", 1)
            setting = Setting(config, self.distribution_strategy or tf.distribute.get_strategy())
            result = globals()[config["style"]](setting)
            setting.step()
            if setting.name == "chief":
                note(config, "result", **{name: np.asarray(value).tolist() for name, value in result.items()})
            return float(np.sum(result["weights"]))

    return tfx.components.TunerFnResult(Tuner(max_trials=1, directory=fn_args.working_dir), {})
