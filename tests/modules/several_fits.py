"""Trials that call `fit` more than once. The second rate is better after every epoch, and so stops early sooner."""

import keras
import keras_tuner
import numpy as np
import tensorflow as tf
from tfx import v1 as tfx

X = np.ones((8, 1), "float32")


class Line(keras_tuner.HyperModel):
    def __init__(self, style):
        super().__init__()
        self.style = style

    def build(self, hp):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros", use_bias=False)])
        model.compile(keras.optimizers.SGD(hp.Choice("rate", [0.05, 0.2, 0.001])), "mse", run_eagerly=True)
        return model

    def fit(self, hp, model, **_):
        def train(model, target, epochs=8):
            stop = keras.callbacks.EarlyStopping(min_delta=0.01, patience=1)
            data = tf.data.Dataset.from_tensors((X, target * X))
            return model.fit(data, validation_data=data, epochs=epochs, callbacks=[stop], verbose=0)

        if self.style == "folds":
            return float(np.mean([min(train(self.build(hp), fold).history["val_loss"]) for fold in (1, 3)]))
        if self.style == "phases":
            train(model, 1)
            return train(model, 3)
        if self.style == "loop":
            return [train(model, 1, epochs=1) for _ in range(5)][-1]
        return train(model, 1)


def tuner_fn(fn_args):
    style = fn_args.custom_config["style"]
    executions = 2 if style == "executions" else 1
    tuner = keras_tuner.GridSearch(Line(style), "val_loss", executions_per_trial=executions)
    return tfx.components.TunerFnResult(tuner, {})
