"""Workarounds that have no end-to-end test."""

import keras

from tfx_flock.compat.multiworker import steps, wire


def test_an_untested_keras_is_refused_on_several_workers_only(monkeypatch):
    model = keras.Sequential()
    monkeypatch.setattr(keras, "__version__", "3.99.0")
    assert steps.refusal(model) is None
    monkeypatch.setattr(wire, "spans_workers", lambda model: True)
    assert "this is 3.99.0" in steps.refusal(model)
