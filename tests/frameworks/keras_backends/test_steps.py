"""Whole steps with Keras on the backend that KERAS_BACKEND names, beside stock TFX."""

import keras
import numpy as np
import pytest

from tests.modules import keras_anywhere
from tfx_flock import JobError, Replicas, Search, load_best_model
from tfx_flock.search.events import TrialStatus

BACKEND = keras.backend.backend()


def test_training_through_a_kill_gives_the_stock_result_and_never_starts_tensorflow(step, capfd):
    (stock := step.stock()).train("keras_anywhere")
    late = {"KERAS_BACKEND": "tensorflow"}
    step.train("keras_anywhere", Replicas(checkpoint_interval=0), faults={"3": "kill"}, environment=late)

    assert BACKEND != "tensorflow"
    assert step.result() == stock.result()
    assert [each["epoch"] for each in step.noted("epoch")] == [0, 1, 2, 3, 0, 3, 4]  # The first step is run again.
    assert step.outputs["model"][0].get_float_custom_property("metrics/mae") == stock.result()["history"]["mae"][-1]
    assert step.noted("tensorflow") == stock.noted("tensorflow") == [{"has_started": False}]
    assert f"Keras runs on {BACKEND}, although your code sets KERAS_BACKEND=tensorflow" in capfd.readouterr().err


@pytest.mark.parametrize(
    "sizes", [{"epochs": 4, "batch_size": 64}, {"epochs": 1, "batch_size": 4}], ids=["epochs", "one"]
)
def test_a_search_prunes_and_keeps_the_stock_winner(step, sizes):
    stock = step.stock().tune("keras_anywhere", sizes=sizes)
    rows = step.tune("keras_anywhere", 1, Search(pruner="asha", reduction_factor=2, keep_best=1), sizes=sizes)

    assert rows[0] == stock[0]
    assert TrialStatus.PRUNED in [trial.status for trial in step.ledger().trials.values()]
    model = load_best_model(str(step.output("tuner_results")), keras_anywhere.build)
    loss, _ = model.evaluate(keras_anywhere.X[:64], keras_anywhere.Y[:64], verbose=0)
    assert loss == pytest.approx(stock[0]["score"], rel=1e-4)


def test_several_workers_train_one_model_or_are_refused(step):
    with pytest.raises(JobError, match="would train a separate model in each process"):
        step.train("keras_anywhere", Replicas(workers=2))
    assert not step.noted("epoch")
    if BACKEND == "jax":
        (stock := step.stock()).train("keras_anywhere", one_batch=True, dropout=0.0)
        step.execution += 1
        step.train("keras_anywhere", Replicas(workers=2), distributes=True, one_batch=True, dropout=0.0)
        np.testing.assert_allclose(step.result()["weights"], stock.result()["weights"], rtol=1e-3)
        np.testing.assert_allclose(step.result()["history"]["loss"], stock.result()["history"]["loss"], rtol=1e-3)
