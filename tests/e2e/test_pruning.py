"""Pruners on Keras modules as users write them."""

import pytest

from tfx_flock import Local, Search
from tfx_flock.tuner import long_epoch

RATES = [0.02, 1e-5, 0.021]
RACE = Search(sampler="auto", pruner="auto", first_points=[{"rate": rate} for rate in RATES[:2]])


@pytest.fixture
def step(step):
    step.backend = Local(in_process=True)
    return step


def statuses(step):
    return [trial.status.value for trial in step.ledger().trials.values()]


@pytest.mark.parametrize(("keras", "search"), [("keras", RACE), ("tf_keras", Search(pruner="asha"))])
def test_one_long_epoch_is_pruned_inside_and_its_survivor_is_untouched(step, keras, search, monkeypatch):
    monkeypatch.setattr(long_epoch, "_FREE_SECONDS", 1000)  # On a busy machine, tracing would use them up.
    step.tune("long_epoch", 1, search, keras=keras, rates=RATES[:2], is_sampled=bool(search.sampler))
    assert statuses(step) == ["completed", "pruned"]
    assert step.noted("fit")[1]["steps"] in (9, 18, 27, 54, 81)
    step.execution = 2
    step.tune("long_epoch", 1, keras=keras, rates=RATES[:1])
    scored, left_alone = ({**noted, "pid": 0, "time": 0} for noted in step.noted("survivor"))
    assert scored == left_alone


def test_a_pruner_that_gets_no_values_says_so(step, capsys):
    step.tune("long_epoch", 1, Search(pruner="asha"), keras="keras", rates=RATES[:2], scores_afterwards=True)
    assert capsys.readouterr().err.count("no chance to stop a trial, as no epoch's logs have val_loss") == 1
    assert statuses(step) == ["completed"] * 2


@pytest.mark.parametrize("style", ["executions", "folds", "phases", "loop"])
def test_a_fit_is_compared_with_the_same_fit_of_other_trials(step, style, capsys):
    rows = step.tune("several_fits", 1, Search(pruner="asha"), style=style)
    assert (rows[0]["rate"], statuses(step)) == (0.2, ["completed", "completed", "pruned"])
    assert "no chance" not in capsys.readouterr().err
