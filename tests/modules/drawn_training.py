"""Trains small classifiers, each a combination of the ways in which people write Keras code.

`custom_config["cases"]` names a choice from each table below, for each model.
"""

import importlib
import os
import traceback

import numpy as np
import tensorflow as tf
from witness import save_result

# Batches of 8, 8 and 3, and of 8 and 1: the last leaves a worker with nothing.
ROWS, VALIDATION_ROWS, BATCH = 19, 9, 8
_RANDOM = np.random.RandomState(0)
X = _RANDOM.randn(ROWS, 3).astype("float32")
Y = (X[:, :1] + _RANDOM.randn(ROWS, 1) > 0).astype("float32")
WEIGHTS = (_RANDOM.rand(ROWS) * 3).astype("float32")


def dense(K, units, **options):
    return K.layers.Dense(units, kernel_initializer=K.initializers.GlorotUniform(seed=units), **options)


def penalised(K, reduce):
    class Penalty(K.layers.Layer):
        def call(self, inputs):
            self.add_loss(0.02 * reduce(tf.square(tf.cast(inputs, tf.float32))))
            return inputs

    return Penalty()


LAYERS = {
    "plain": lambda K: [],
    "weight penalty": lambda K: [dense(K, 5, kernel_regularizer="l2")],
    "activity penalty": lambda K: [dense(K, 5, activity_regularizer="l2", dtype="float32")],
    "added mean": lambda K: [penalised(K, tf.reduce_mean)],
    "added sum and mean": lambda K: [penalised(K, tf.reduce_sum), dense(K, 5), penalised(K, tf.reduce_mean)],
    "batch norm": lambda K: [K.layers.BatchNormalization(momentum=0.5, center=False)],
}


def from_loss_objects(K):
    squared, absolute = K.losses.MeanSquaredError(), K.losses.MeanAbsoluteError()
    return lambda y, predicted: 0.5 * squared(y, predicted) + absolute(y, predicted)


def loss_subclass(K):
    class Quartic(K.losses.Loss):
        def call(self, y, predicted):
            return tf.reduce_mean((y - predicted) ** 4, axis=-1)

    return Quartic()


def soft_dice(y, predicted):
    return 1 - (2 * tf.reduce_sum(y * predicted) + 1) / (tf.reduce_sum(y) + tf.reduce_sum(predicted) + 1)


LOSSES = {
    "by name": lambda K: "binary_crossentropy",
    "summed": lambda K: K.losses.MeanSquaredError(reduction="sum"),
    "for each row": lambda K: lambda y, predicted: tf.abs(y - predicted)[:, 0] ** 1.5,
    "root of a mean": lambda K: lambda y, predicted: tf.sqrt(tf.reduce_mean((y - predicted) ** 2)),
    "ratio": lambda K: soft_dice,
    "from loss objects": from_loss_objects,
    "subclass": loss_subclass,
}


def metric_subclass(K):
    class WorstError(K.metrics.Metric):
        """The sum, over batches, of each batch's largest error."""

        def __init__(self):
            super().__init__(name="worst")
            self.total = self.add_weight(name="total", shape=(), initializer="zeros")

        def update_state(self, y, predicted, sample_weight=None):
            self.total.assign_add(tf.reduce_max(tf.abs(y - predicted)))

        def result(self):
            return self.total

    return [WorstError()]


METRICS = {
    "none": lambda K: [],
    "by name": lambda K: ["mae"],
    "stateful": lambda K: [K.metrics.RootMeanSquaredError(), K.metrics.TruePositives(0.0, name="positives")],
    "loss object": lambda K: [K.losses.Huber(name="huber")],
    "function of a batch": lambda K: [soft_dice],
    "subclass": metric_subclass,
}

OPTIMIZERS = {
    "momentum": lambda K: K.optimizers.SGD(0.05, momentum=0.5),
    "adamw": lambda K: K.optimizers.AdamW(0.02, weight_decay=0.1, epsilon=0.01),
    "clipnorm": lambda K: K.optimizers.SGD(0.5, clipnorm=0.05),
    "global clipnorm": lambda K: K.optimizers.RMSprop(0.02, global_clipnorm=0.1, epsilon=0.01),
    "clipvalue": lambda K: K.optimizers.SGD(0.5, clipvalue=0.02),
    "moving average": lambda K: K.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5),
    "schedule": lambda K: K.optimizers.SGD(K.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)),
    "legacy": lambda K: (K.optimizers if K.__name__ == "keras" else K.optimizers.legacy).Adagrad(0.05, clipnorm=0.5),
}


def overriding_compute_loss(K, reduce):
    class Overriding(K.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return super().compute_loss(x, y, y_pred, sample_weight) + 0.1 * reduce(tf.square(y_pred - 0.5))

    return Overriding


def with_own_step(K, find_loss, clips=False):
    class OwnStep(K.Model):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.tracker, self.seen = K.metrics.Mean(name="own"), K.metrics.Sum(name="seen")

        def train_step(self, data):
            with tf.GradientTape() as tape:
                predicted = self(data[0], training=True)
                loss = find_loss(self, data[0], data[1], predicted)
            gradients = tape.gradient(loss, self.trainable_variables)
            if clips:
                gradients, _ = tf.clip_by_global_norm(gradients, 0.1)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
            self.tracker.update_state(loss)
            self.seen.update_state(tf.cast(tf.shape(data[0])[0], tf.float32))
            return {**self.compute_metrics(data[0], data[1], predicted, None), "last": loss}

    return OwnStep


def for_replicas(model, _x, y, predicted):
    """As TensorFlow's guide to distributed training has it."""
    loss = tf.nn.compute_average_loss(tf.square(y - predicted)[:, 0], global_batch_size=BATCH)
    return loss + tf.nn.scale_regularization_loss(0.01 * tf.nn.l2_loss(model.trainable_weights[0]))


STEPS = {
    "built in": lambda K: K.Model,
    "compute_loss with a mean": lambda K: overriding_compute_loss(K, tf.reduce_mean),
    "compute_loss with a sum": lambda K: overriding_compute_loss(K, tf.reduce_sum),
    "own, from compute_loss": lambda K: with_own_step(K, lambda model, x, y, p: model.compute_loss(x, y, p)),
    "own, clipped": lambda K: with_own_step(K, lambda _, x, y, p: tf.reduce_mean(tf.square(y - p)), clips=True),
    "own, from a loss object": lambda K: with_own_step(K, lambda _, x, y, p: K.losses.MeanSquaredError()(y, p) ** 0.5),
    "own, for replicas": lambda K: with_own_step(K, for_replicas),
}


def rows(arrays):
    return tf.data.Dataset.from_tensor_slices(arrays)


def batch_at(arrays, index):
    return tuple(array[index * BATCH : (index + 1) * BATCH] for array in arrays)


def sequence(K, arrays):
    class Batches(K.utils.Sequence):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return batch_at(arrays, index)

    return {"x": Batches(), "shuffle": False}


INPUTS = {
    "arrays": lambda K, a: {
        **dict(zip(("x", "y", "sample_weight"), a, strict=False)),
        "batch_size": BATCH,
        "shuffle": False,
    },
    "dataset": lambda K, a: {"x": rows(a).batch(BATCH)},
    "seeded shuffle": lambda K, a: {"x": rows(a).shuffle(ROWS, seed=1).batch(BATCH)},
    "whole batches": lambda K, a: {"x": rows(a).batch(BATCH, drop_remainder=True)},
    "endless": lambda K, a: {"x": rows(a).repeat().batch(7), "steps_per_epoch": 4},
    "generator": lambda K, a: {"x": (batch_at(a, n % 3) for n in range(99)), "steps_per_epoch": 3},
    "sequence": sequence,
}

CHOICES = {
    "layers": list(LAYERS),
    "loss": list(LOSSES),
    "metrics": list(METRICS),
    "optimizer": list(OPTIMIZERS),
    "step": list(STEPS),
    "input": list(INPUTS),
    "weights": ["none", "sample", "class"],
    "precision": ["float32", "float32", "mixed_float16", "mixed_bfloat16"],
    "execution": ["graph", "graph", "two steps at a time", "eager"],
}


def train(K, case, strategy):
    K.mixed_precision.set_global_policy(case["precision"])
    with strategy.scope():
        hidden = given = K.Input((3,))
        for layer in [dense(K, 4, activation="tanh"), *LAYERS[case["layers"]](K)]:
            hidden = layer(hidden)
        model = STEPS[case["step"]](K)(given, dense(K, 1, activation="sigmoid", dtype="float32")(hidden))
        optimizer = OPTIMIZERS[case["optimizer"]](K)
        if (case["precision"], case["loss"]) == ("mixed_float16", "summed") and not case["step"].startswith("own"):
            # At the default scale a whole batch's sum overflows in float16, where each worker's part does not.
            optimizer = K.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=2.0**8)
        model.compile(
            optimizer=optimizer,
            loss=LOSSES[case["loss"]](K),
            metrics=METRICS[case["metrics"]](K),
            weighted_metrics=["mse"] if case["weights"] != "none" else [],
            steps_per_execution=2 if case["execution"] == "two steps at a time" else 1,
            run_eagerly=case["execution"] == "eager",
            # Nothing in a step of one's own unscales the loss.
            **({"auto_scale_loss": not case["step"].startswith("own")} if K.__name__ == "keras" else {}),
        )
    arrays, batches = (X, Y, WEIGHTS) if case["weights"] == "sample" else (X, Y), []
    history = model.fit(
        **INPUTS[case["input"]](K, arrays),
        class_weight={0: 0.5, 1: 2.0} if case["weights"] == "class" else None,
        validation_data=rows(arrays).take(VALIDATION_ROWS).batch(BATCH),
        epochs=2,
        callbacks=[K.callbacks.LambdaCallback(on_batch_end=lambda _, logs: batches.append(dict(logs)))],
        verbose=0,
    )
    return {
        **history.history,
        **{f"first batch's {name}": [value] for name, value in batches[0].items()},
        "weights": np.concatenate([np.ravel(weight) for weight in model.get_weights()]),
        "iterations": [model.optimizer.iterations.numpy()],
        "predicted": model.predict(X, verbose=0).ravel(),
    }


def run_fn(fn_args):
    K = importlib.import_module(fn_args.custom_config["keras"])
    strategy = (
        tf.distribute.MultiWorkerMirroredStrategy() if "TF_CONFIG" in os.environ else tf.distribute.get_strategy()
    )
    results = []
    for case in fn_args.custom_config["cases"]:
        try:
            results.append(train(K, case, strategy))
        except Exception as error:
            traceback.print_exc()
            results.append(f"{type(error).__name__}: {error}")
    save_result(fn_args, results)
