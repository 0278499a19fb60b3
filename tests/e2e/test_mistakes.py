"""The usual mistakes are named at once, and a model's metrics are those of its published weights."""

import functools
import json
import shutil

import keras
import numpy as np
import pytest

import tfx_flock
from tfx_flock import ConfigError, JobError, Local, Replicas
from tfx_flock.report import status
from tfx_flock.storage.run import State


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def stored_metrics(step):
    return json.loads((step.output("model_run") / "metrics.json").read_text(), parse_constant=refuse)


@pytest.fixture
def here(step):
    step.backend = Local(in_process=True)
    return step


def test_an_objective_that_no_metric_has_ends_the_search_at_its_first_trial(step):
    with pytest.raises(JobError) as failure:
        step.tune("usual_mistakes", parallel=1, objective="val_mea")
    assert "which are: loss, mae, val_loss, val_mae.\nDid you mean 'val_mae'?" in str(failure.value)
    assert len(str(failure.value).splitlines()) <= 5
    assert len(step.ledger().trials) == 1


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"fit": {"validation_data": None}, "keras": "tf_keras"}, "needs validation_data"),
        ({"fit": {"validation_freq": 2}}, "logged in only 1 of 2 epochs"),
        ({"endless": True}, "endless data as `validation_data`, and no `validation_steps`"),
    ],
)
def test_other_mistakes_end_it_there_too(here, mistake, words):
    with pytest.raises(ConfigError, match=words):
        here.tune("usual_mistakes", parallel=1, **mistake)
    assert len(here.ledger().trials) == 1


def test_a_metric_that_only_one_point_lacks_fails_only_that_trial(here):
    rows = here.tune("usual_mistakes", parallel=1, objective="val_mae", lacks_mae_at=0.2)
    assert sorted(row["rate"] for row in rows) == [0.1, 0.3]


def test_endless_training_data_is_named_with_its_line(step):
    with pytest.raises(JobError, match=r"fit\(\) at usual_mistakes.py:\d+ has endless data as `x`") as failure:
        step.train("usual_mistakes", endless=True)
    assert len(str(failure.value).splitlines()) <= 5


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
@pytest.mark.parametrize("best", ["stop", "load", None])
def test_the_metrics_are_those_of_the_published_weights(here, capfd, library, best):
    here.train("usual_mistakes", keras=library, best=best, nan_in=4 if best else None)
    stored, (model,) = stored_metrics(here), here.outputs["model"]
    shown = [
        stored["metrics"]["val_loss"],
        model.get_float_custom_property("metrics/val_loss"),
        status.describe(State(here.state)).training.metrics["val_loss"],
    ]
    assert shown == pytest.approx([here.result()["val_loss"]] * 3, rel=1e-4)
    assert "[Trainer] WARNING" not in capfd.readouterr().err
    if best:
        assert (stored["last_epoch"]["val_loss"], stored["epoch"]) == (None, 3)
        assert model.get_int_custom_property("restored_epoch") == 3
    else:
        assert set(stored) == {"version", "metrics"}


def test_they_are_so_after_a_restart(step):
    step.train("usual_mistakes", Replicas(checkpoint_interval=0), best="stop", dies_in=4)
    assert (step.notes / "died").exists()
    assert stored_metrics(step)["epoch"] == 3
    assert stored_metrics(step)["metrics"]["val_loss"] == pytest.approx(step.result()["val_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [({"nan_in": 1}, "loss is nan"), ({"spoils_weights": True, "keras": "tf_keras"}, ": its weights hold NaN")],
)
def test_a_model_that_is_nan_is_marked(here, capfd, mistake, words):
    here.train("usual_mistakes", **mistake)
    assert words in capfd.readouterr().err
    assert here.outputs["model"][0].get_int_custom_property("has_nan") == 1
    assert (stored_metrics(here)["metrics"]["loss"] is None) == ("nan_in" in mistake)


def test_or_fails_the_step_if_that_is_asked_for(step):
    with pytest.raises(JobError, match="DIVERGED"):
        step.train("usual_mistakes", properties={"flock_fail_on_nan": "true"}, nan_in=1)
    assert list(step.output("model").iterdir()) == []
    assert status.describe(State(step.state)).state == "failed"


def two_phases(model, fit):
    """The second has more to train, and spoils it."""
    model.layers[0].trainable = False
    model.compile(keras.optimizers.SGD(0.1), "mse")
    fit(epochs=2)
    best, model.layers[0].trainable = model.get_weights(), True
    model.compile(keras.optimizers.SGD(1e9), "mse")
    fit(epochs=4)
    model.set_weights(best)


def one_epoch_at_a_time(model, fit):
    model.compile(keras.optimizers.SGD(0.1), "mse")
    kept = []
    for _ in range(3):
        tfx_flock.training.report_metrics({"own": fit().history["val_loss"][0]})
        kept.append(model.get_weights())
    model.set_weights(kept[0])


def swapped_averages(model, fit):
    model.compile(keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5), "mse")
    rates = keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 if epoch < 2 else 2.0)
    report = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: tfx_flock.training.report_metrics({"own": 9}))
    stop = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
    fit(epochs=6, callbacks=[keras.callbacks.SwapEMAWeights(swap_on_epoch=True), rates, report, stop])


def averaged_at_the_end(model, fit):
    model.compile(keras.optimizers.SGD(0.05, use_ema=True), "mse")
    fit(epochs=2)


@pytest.mark.parametrize("style", [two_phases, one_epoch_at_a_time, swapped_averages, averaged_at_the_end])
def test_other_ways_back_give_the_models_own_metrics_or_a_warning(tmp_path, style):
    def run_fn(fn_args):
        x, ones = np.linspace(-1, 1, 16)[:, None], {"kernel_initializer": "ones"}
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, **ones), keras.layers.Dense(1, **ones)])
        tfx_flock.training.report_metrics({"rows": 16})
        style(model, functools.partial(model.fit, x, 2 * x, validation_data=(x, 2 * x), verbose=0))
        tfx_flock.training.report_metrics({"true": np.mean((model(x).numpy() - 2 * x) ** 2)})
        model.save_weights(tmp_path / "model.weights.h5")
        shutil.copytree(tmp_path, fn_args.serving_model_dir, ignore=shutil.ignore_patterns("runs"))

    trained = tfx_flock.train(run_fn, root=tmp_path / "runs", fail_on_nan=True)
    is_right = trained.metrics["val_loss"] == pytest.approx(trained.metrics["true"], rel=1e-4)
    assert (
        is_right == (style is not averaged_at_the_end) != bool(trained.properties.get("metrics_are_of_other_weights"))
    )
    assert ("rows" in trained.metrics, "own" in trained.metrics) == (True, False)
