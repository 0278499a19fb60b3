"""An embedding that is sharded over parameter servers. With one worker to serve the chief, its steps are in order."""

import os
import signal
import time

import numpy as np
import tensorflow as tf
import tf_keras
from witness import first_time, note, save_result

IDS = np.arange(48)[:, None] % 10


def run_fn(fn_args):
    config, strategy = fn_args.custom_config, tf.distribute.get_strategy()
    if "TF_CONFIG" in os.environ:
        shards = tf.distribute.experimental.partitioners.FixedShardsPartitioner(2)
        strategy = tf.distribute.ParameterServerStrategy(
            tf.distribute.cluster_resolver.TFConfigClusterResolver(), shards
        )
    with strategy.scope():
        table = tf_keras.layers.Embedding(10, 4, tf_keras.initializers.Constant(0.1))
        model = tf_keras.Sequential([tf_keras.Input((1,)), table, tf_keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(tf_keras.optimizers.legacy.Adam(0.05), "mse")

    def begin(epoch, _logs):
        note(config, "epoch", epoch=epoch)
        if epoch == 2 and "TF_CONFIG" in os.environ and first_time(config, "struck"):
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)

    rows = tf.data.Dataset.from_tensor_slices((IDS, np.sin(IDS))).batch(8).repeat()
    callbacks = [tf_keras.callbacks.LambdaCallback(on_epoch_begin=begin)]
    history = model.fit(rows, steps_per_epoch=6, epochs=4, callbacks=callbacks, verbose=0)
    save_result(fn_args, [*history.history["loss"], *np.concatenate([np.ravel(each) for each in model.get_weights()])])
