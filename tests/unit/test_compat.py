"""Workarounds that have no end-to-end test."""

import keras
import tf_keras
from tensorflow.python.autograph.impl import conversion

from tfx_flock.compat import autograph
from tfx_flock.compat.multiworker import steps, wire


def test_autograph_leaves_tf_keras_alone():
    autograph.skip_libraries()
    assert conversion.is_allowlisted(tf_keras.Model.train_step)


def test_an_untested_keras_is_refused_on_several_workers_only(monkeypatch):
    model = keras.Sequential()
    monkeypatch.setattr(keras, "__version__", "3.99.0")
    assert steps.refusal(model) is None
    monkeypatch.setattr(wire, "spans_workers", lambda model: True)
    assert "this is 3.99.0" in steps.refusal(model)
