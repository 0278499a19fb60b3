import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.data import Dataset

from tfx_flock import ConfigError
from tfx_flock.compat import table
from tfx_flock.frameworks.keras.endless_data import is_endless

NUMBER = tf.TensorSpec((), tf.int64)


def for_ever():
    while True:
        yield from range(3)


def until_three():
    number = 0
    while True:
        if (number := number + 1) > 3:
            break
        yield number


def uncounted():
    return Dataset.range(4).filter(lambda number: number > 0)


DATA = {
    "repeat": lambda: uncounted().repeat(),
    "filtered": lambda: Dataset.range(4).repeat().filter(lambda number: number > 0).batch(2).unbatch().prefetch(1),
    "twice": lambda: uncounted().repeat(2),
    "take": lambda: uncounted().repeat().filter(lambda number: number > 1).take(5),
    "take_while": lambda: Dataset.counter().take_while(lambda number: number < 5),
    "zip": lambda: Dataset.zip(Dataset.counter(), uncounted()),
    "endless zip": lambda: Dataset.zip(Dataset.counter(), Dataset.counter().filter(lambda number: number > 0)),
    "concatenate": lambda: uncounted().concatenate(Dataset.counter().filter(lambda number: number > 0)),
    "sampled": lambda: Dataset.sample_from_datasets([uncounted(), uncounted()]),
    "sampled until one ends": lambda: Dataset.sample_from_datasets([uncounted(), Dataset.counter()], None, 1, True),
    "sampled for ever": lambda: Dataset.sample_from_datasets([uncounted().repeat(), Dataset.counter()]),
    "chosen": lambda: Dataset.choose_from_datasets([Dataset.counter(), Dataset.counter()], uncounted().map(tf.sign)),
    "generator": for_ever,
    "generator that ends": until_three,
    "from_generator": lambda: Dataset.from_generator(for_ever, output_signature=NUMBER).batch(2),
    "from_generator that ends": lambda: Dataset.from_generator(generator=until_three, output_signature=NUMBER),
}


@pytest.fixture(autouse=True)
def _installed(patches):
    patches.install(table.ENDLESS_DATA)


@pytest.mark.parametrize("make", DATA.values(), ids=DATA)
def test_data_is_called_endless_if_reading_it_shows_that(make):
    assert is_endless(make()) == (len(list(itertools.islice(make(), 50))) == 50)


def line(K):
    model = K.Sequential([K.Input((1,)), K.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, Dataset.from_tensors((np.ones((2, 1)), np.ones((2, 1)))).repeat()


@pytest.mark.parametrize("K", [keras, tf_keras], ids=["keras", "tf_keras"])
@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_each_call_needs_its_steps(K, method):
    model, rows = line(K)
    with pytest.raises(ConfigError, match=f"{method}.. at test_endless_data.py"):
        getattr(model, method)(rows, callbacks=[K.callbacks.TerminateOnNaN(), K.callbacks.LambdaCallback()])
    assert getattr(model, method)(rows, verbose=0, **{"steps_per_epoch" if method == "fit" else "steps": 1}) is not None


def test_a_callback_may_be_what_ends_it(patches):
    model, rows = line(keras)
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", True))
    assert len(model.fit(rows, callbacks=[stop], verbose=0).history["loss"]) == 1
    assert "a callback of yours may stop it" in patches.said[0]
