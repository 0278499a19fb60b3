"""A search whose better trial waits after its second epoch. The loss after each epoch is known in closed form."""

import keras
import keras_tuner
import numpy as np
from tfx import v1 as tfx
from witness import note, wait_for

X = np.ones((8, 1), "float32")


def build(hp):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros", use_bias=False)])
    model.compile(keras.optimizers.SGD(hp.Float("rate", 0.01, 0.3)), "mse", run_eagerly=True)
    return model


def tuner_fn(fn_args):
    config = fn_args.custom_config

    class Line(keras_tuner.HyperModel):
        def build(self, hp):
            return build(hp)

        def fit(self, hp, model, callbacks):
            def begin(epoch, _logs):
                if epoch == 2 and hp["rate"] > 0.1:
                    note(config, "waiting")
                    wait_for(config, "go")

            callbacks = [*callbacks, keras.callbacks.LambdaCallback(on_epoch_begin=begin)]
            size = hp.Choice("batch_size", [8, 16])
            history = model.fit(X, X, size, epochs=4, validation_data=(X, X), callbacks=callbacks, verbose=0)
            hp.Float("threshold", 0.2, 0.8, default=0.5)
            return history

    return tfx.components.TunerFnResult(keras_tuner.RandomSearch(Line(), "val_loss", max_trials=2), {})
