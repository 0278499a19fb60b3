"""What a worker does to a trial's fit, against the same fit left alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tfx_flock.frameworks.keras import scoring

X = np.random.RandomState(0).randn(64, 2).astype("float32")
Y = np.sort(X.sum(axis=1))


def shuffled():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(64).batch(4)


DATA = {
    "one dataset for both": lambda: dict.fromkeys(("x", "validation_data"), shuffled()) | {"validation_steps": 3},
    "a split": lambda: {"x": X, "y": Y, "sample_weight": np.abs(Y), "validation_split": 0.5, "batch_size": 4},
}


pytestmark = pytest.mark.usefixtures("unseeded_afterwards")


def train(library, data, scores):
    library.utils.set_random_seed(1)
    given = library.Input((2,))
    noisy = library.layers.Dropout(0.3)(library.layers.Dense(4)(given), training=True)
    model = library.Model(given, library.layers.Dense(1)(library.layers.BatchNormalization()(noisy)))
    model.compile("sgd", "mse", metrics=["mae"])
    scorer, found = scoring.Scorer(model, arguments := DATA[data]()), []
    watch = library.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: found.append(scorer.score(2)) if scores and batch % 6 == 1 else None
    )
    history = model.fit(**arguments, epochs=2, callbacks=[watch], verbose=0)
    assert all(set(logs) == {"val_loss", "val_mae"} for logs in found)
    assert bool(found) == scores
    return history.history, [array.tolist() for array in model.get_weights()]


@pytest.mark.parametrize(("library", "data"), list(zip([tf_keras, keras], DATA, strict=True)))
def test_it_changes_no_weight_and_no_history(library, data):
    assert train(library, data, scores=True) == train(library, data, scores=False)


LABELS = np.repeat([0.0, 1.0], 32)
SORTED = {
    "arrays": lambda: (X, LABELS),
    "a dataset": lambda: tf.data.Dataset.from_tensor_slices((X, LABELS)).batch(2),
    "one of unknown length": lambda: SORTED["a dataset"]().filter(lambda *_: True),
}


@pytest.mark.parametrize("data", SORTED)
def test_sorted_rows_are_sampled_from_end_to_end(data):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile("sgd", "mae")
    model.make_train_function()
    model.make_test_function()
    assert scoring.Scorer(model, {"validation_data": SORTED[data](), "batch_size": 4}).score(2) == {"val_loss": 0.5}


def test_a_generator_is_never_read():
    batches = iter([(X, Y)])
    for data in (batches, tf.data.Dataset.from_generator(lambda: batches, (tf.float32, tf.float32))):
        with pytest.raises(scoring.CannotScore, match="might change it"):
            scoring.Scorer(None, {"validation_data": data}).score(1)
    assert next(batches)[0] is X


def test_neither_a_dataset_that_another_has_captured_nor_an_eager_model_is_touched():
    inner, model = shuffled(), keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mae", run_eagerly=True)
    for data, reason in [(tf.data.Dataset.range(2).flat_map(lambda _: inner), "shares state"), ((X, Y), "eagerly")]:
        with pytest.raises(scoring.CannotScore, match=reason):
            scoring.Scorer(model, {"validation_data": data}).score(1)


def test_what_the_training_data_draws_meanwhile_is_not_drawn_again():
    class Drawing(keras.Sequential):
        def evaluate(self, **_):
            return {"drawn": np.random.rand()}

    (model := Drawing([keras.Input((2,)), keras.layers.Dense(1)])).compile("sgd", "mae")
    model.make_train_function()
    scorer = scoring.Scorer(model, {"x": iter([]), "validation_data": (X, Y)})
    assert scorer.score(1) != scorer.score(1)
