"""The workarounds that only save time must change no result. The others have end-to-end tests."""

import math

import keras
import keras_tuner
import pytest
import tf_keras
from hypothesis import given
from hypothesis import strategies as st
from keras_tuner.src.engine import metrics_tracking
from tensorflow.python.autograph.impl import conversion

from tfx_flock.compat import autograph, hyperparameters, metric_history
from tfx_flock.compat.multiworker import steps, wire


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(-9, 9)), min_size=1, max_size=4), st.sampled_from([min, max]))
def test_the_best_of_a_metric_is_the_best_mean_of_a_step(reports, best):
    metric_history.find_best_quickly()
    history = metrics_tracking.MetricHistory(best.__name__)
    for step, value in reports:
        history.update(value, step)
    by_step = [[value for at, value in reports if at == step] for step, _ in reports]
    assert history.get_best_value() == pytest.approx(best(math.fsum(each) / len(each) for each in by_step), abs=1e-9)


def test_a_quick_copy_is_equal_and_independent():
    hyperparameters.copy_quickly()
    original = keras_tuner.HyperParameters()
    original.Choice("kind", ["a", "b"])
    original.Int("units", 1, 3, parent_name="kind", parent_values=["b"])
    before, twin = original.get_config(), original.copy()
    assert twin.get_config() == before
    twin.Int("units", 5, 9, parent_name="kind", parent_values=["a"])
    assert original.get_config() == before != twin.get_config()


def test_autograph_leaves_tf_keras_alone():
    autograph.skip_libraries()
    assert conversion.is_allowlisted(tf_keras.Model.train_step)


def test_an_untested_keras_is_refused_on_several_workers_only(monkeypatch):
    model = keras.Sequential()
    monkeypatch.setattr(keras, "__version__", "3.99.0")
    assert steps.refusal(model) is None
    monkeypatch.setattr(wire, "spans_workers", lambda model: True)
    assert "this is 3.99.0" in steps.refusal(model)
