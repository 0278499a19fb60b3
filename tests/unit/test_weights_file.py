import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tfx_flock import DataError
from tfx_flock.frameworks.keras import weights_file

X = np.random.RandomState(0).rand(4, 2).astype("float32")


def subclassed(library, depth=2):
    class Scaled(library.Model):
        def __init__(self):
            super().__init__()
            self.hidden = [library.layers.Dense(2) for _ in range(depth)]
            self.scale = tf.Module()
            self.scale.factor = tf.Variable(1.0, trainable=False)

        def call(self, x):
            for layer in self.hidden:
                x = layer(x)
            return x * self.scale.factor

    return Scaled()


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_model_comes_back_whole_or_not_at_all(tmp_path, library):
    trained, file = subclassed(library), tmp_path / "model.weights.h5"
    trained.compile("adam", "mse", metrics=["mae"], run_eagerly=True)
    trained.fit(X, X, verbose=0)
    trained.scale.factor.assign(3.0)
    weights_file.save(trained, file)
    for is_compiled in (False, True):
        loaded = subclassed(library)
        if is_compiled:
            loaded.compile("sgd", "mae", metrics=["mse", "mape"])
        weights_file.load(loaded, file)
        assert np.array_equal(loaded(X), trained(X))
    with pytest.raises(DataError, match="must make the trial's model"):
        weights_file.load(subclassed(library, depth=1), file)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_vocabulary_comes_back_although_the_new_model_has_another(tmp_path, library):
    def adapted(words):
        (lookup := library.layers.IntegerLookup()).adapt(np.array(words))
        given = library.Input((1,), dtype="int64")
        return library.Model(given, library.layers.Embedding(3, 2)(lookup(given)))

    weights_file.save(trained := adapted([5, 5, 7]), file := tmp_path / "model.weights.h5")
    weights_file.load(loaded := adapted([5, 7, 7]), file)
    assert np.array_equal(loaded(np.array([[5], [7]])), trained(np.array([[5], [7]])))
