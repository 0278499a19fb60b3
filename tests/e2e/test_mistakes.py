"""The usual mistakes are named at once, and a model's metrics are those of its published weights."""

import json

import pytest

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


@pytest.mark.parametrize("keras", ["keras", "tf_keras"])
@pytest.mark.parametrize("best", ["stop", "load", None])
def test_the_metrics_are_those_of_the_published_weights(here, capfd, keras, best):
    here.train("usual_mistakes", keras=keras, best=best, nan_in=4 if best else None)
    stored, (model,) = stored_metrics(here), here.outputs["model"]
    shown = [
        stored["metrics"]["val_loss"],
        model.get_float_custom_property("metrics/val_loss"),
        status.describe(State(here.state)).training.metrics["val_loss"],
    ]
    assert shown == pytest.approx([here.result()["val_loss"]] * 3, rel=1e-4)
    assert "DIVERGED" not in capfd.readouterr().err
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
