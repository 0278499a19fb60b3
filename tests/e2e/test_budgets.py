"""What a search publishes when its budget runs out."""

import importlib

import pytest

from tests.support.steps import MODULES
from tests.support.waiting import until
from tfx_flock import JobError, Search, cli, load_best_model, load_search

POINTS = [{"rate": 0.01}, {"rate": 0.25, "batch_size": 16}]


def loss_after(epochs, rate):
    return (1 - 2 * rate) ** (2 * epochs)


def test_a_stopped_search_publishes_its_leader_and_a_later_run_finishes_it(step, monkeypatch):
    monkeypatch.syspath_prepend(MODULES)
    slow_leader = importlib.import_module("slow_leader")
    options = {"first_points": POINTS, "keep_best": 1, "directory": str(step.root / "state")}
    search = Search(sampler="auto", pruner="auto", **options)
    running = step.in_background(step.tune, "slow_leader", 1, search)
    until(lambda: step.noted("waiting"))
    assert cli.main(["stop", str(step.root / "state")]) == 0

    leader, completed = running.result()
    assert (leader["tuner/unfinished"], step.best()) == (True, {**POINTS[1], "threshold": 0.5})
    assert ("tuner/unfinished" in completed, completed["score"]) == (False, pytest.approx(loss_after(4, 0.01)))
    model = load_best_model(str(step.output("tuner_results")), slow_leader.build)
    assert model.evaluate(slow_leader.X, slow_leader.X, verbose=0) == pytest.approx(leader["score"])
    assert leader["score"] in (loss_after(1, 0.25), loss_after(2, 0.25))
    assert list(load_search(step.output("tuner_results")).status) == ["completed", "unfinished"]

    (step.notes / "go").touch()
    step.execution = 2
    finished, _ = step.tune("slow_leader", 1, search)
    assert ("tuner/unfinished" in finished, finished["score"]) == (False, pytest.approx(loss_after(4, 0.25)))


def test_a_budget_takes_the_place_of_max_trials(step):
    assert len(step.tune(search=Search(budget=5), trials=2)) == 5
    assert step.ledger().ended.reason.value == "budget"


def test_a_budget_is_refused_with_hyperband(step):
    with pytest.raises(JobError, match="cannot be used with HyperbandOracle"):
        step.tune("keras_search", 1, Search(budget=5), keras="keras", tuner="Hyperband", options={"max_epochs": 3})
