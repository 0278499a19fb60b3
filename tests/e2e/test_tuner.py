import json
import os
import signal

import keras_tuner
import pytest

from tests.support.steps import Steps
from tests.support.waiting import is_alive, until
from tfx_flock import JobError
from tfx_flock.processes import resources

KERASES = ["keras", "tf_keras"]


def test_n_workers_run_at_once_beside_the_chief(step):
    search = step.in_background(step.tune, parallel=3, fault="wait")
    until(lambda: len(step.noted("started")) == 3)
    (step.notes / "go").touch()
    rows = search.result()

    assert rows == [{"trial_id": str(x), "score": x + 0.1, "x": x} for x in range(6)]
    assert os.listdir(step.output("best_hyperparameters")) == ["best_hyperparameters.txt"]
    workers = {trial["pid"] for trial in step.noted("started")}
    (chief,) = [built["pid"] for built in step.noted("built") if built["is_chief"]]
    assert len(workers) == 3
    assert chief not in workers
    assert not any(map(is_alive, [chief, *workers]))
    assert max(int(trial["threads"]) for trial in step.noted("started")) <= resources.core_count() // 3 + 1
    assert step.run().logs.names() == ["chief.log", "worker-0.log", "worker-1.log", "worker-2.log"]
    assert [farewell["best"] for farewell in step.noted("farewell")] == [[0.1, 1.1]]


def test_stock_properties_alone_with_the_users_oracle(step, monkeypatch):
    monkeypatch.setenv("KERASTUNER_ORACLE_IP", "127.0.0.1")
    rows = step.tune(parallel=None, oracle="own", trials=3)
    assert [row["x"] for row in rows] == [0, 1, 2]
    assert len({trial["pid"] for trial in step.noted("started")}) == 1


@pytest.mark.parametrize("keras", KERASES)
@pytest.mark.parametrize("tuner", ["RandomSearch", "GridSearch", "BayesianOptimization"])
def test_built_in_tuners_keep_types_and_conditions(step, tuner, keras):
    options = {"max_trials": 4, **({"num_initial_points": 2} if tuner == "BayesianOptimization" else {})}
    extras = {
        "own_optimizer": tuner == "GridSearch",
        "tensorboard": tuner == "RandomSearch" and str(step.root / "tb"),
    }
    rows = step.tune("keras_search", keras=keras, tuner=tuner, options=options, **extras)

    assert len(rows) == 4
    assert [row["score"] for row in rows] == sorted(row["score"] for row in rows)
    tried = {json.dumps(epoch["values"], sort_keys=True) for epoch in step.noted("epoch")}
    for row in rows:
        values = {name: value for name, value in row.items() if name not in ("trial_id", "score")}
        assert json.dumps(values, sort_keys=True) in tried
        assert (type(row["flag"]), type(row["rate"]), row["big"]) == (bool, float, 2**53 + 1)
        assert ("scale" in row) == (row["kind"] == "scaled")
    config = json.loads((step.output("best_hyperparameters") / "best_hyperparameters.txt").read_text())
    assert keras_tuner.HyperParameters.from_config(config)["rate"] == rows[0]["rate"]
    assert {built["tf_keras"] for built in step.noted("built")} == {"keras.src.models.model"}
    assert len(list(step.root.glob("tb/*/execution0/train"))) == (4 if extras["tensorboard"] else 0)


@pytest.mark.parametrize("keras", KERASES)
def test_hyperband_promotions_start_from_their_parents_weights(step, keras):
    rows = step.tune("keras_search", keras=keras, tuner="Hyperband", options={"max_epochs": 2, "factor": 2})

    promoted = [row for row in rows if "tuner/trial_id" in row]
    assert promoted
    assert len(rows) == len(step.ledger().trials)
    for row in promoted:
        parent, child = (
            next(e for e in step.noted("epoch") if e["values"]["rate"] == row["rate"] and e["epoch"] == epoch)
            for epoch in (0, 1)
        )
        assert child["before"] == parent["after"] != parent["before"]
    assert (step.state / "checkpoints").names() == []


def test_a_killed_worker_is_replaced_and_its_trial_runs_again(step):
    search = step.in_background(step.tune, faults={"1": "wait once"})
    victim = until(lambda: (step.notes / "fault-1").exists() and next(t for t in step.noted("started") if t["x"] == 1))
    os.kill(victim["pid"], signal.SIGKILL)

    assert [row["x"] for row in search.result()] == list(range(6))
    assert sorted(trial["x"] for trial in step.noted("started")) == [0, 1, 1, 2, 3, 4, 5]
    assert "SIGKILL" in step.ledger().trials["1"].attempts[0].message


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"broken": "raise"}, ["KeyError: 'tuner_fn went wrong'", "toy_search.py"]),
        ({"broken": "return"}, ["tuner_fn returned <", "TunerFnResult"]),
        ({"broken": "segfault"}, ["before tuner_fn returned", "SIGSEGV"]),
        (
            {"fault": "raise", "trials": 2},
            ["No trial completed (2 failed)", "ZeroDivisionError", "in misbehave"],
        ),
        ({"fault": "raise"}, ["3 trials in a row", "ZeroDivisionError"]),
        ({"fault": "nan"}, ["No trial completed (6 diverged)"]),
    ],
)
def test_a_search_with_no_result_fails_with_the_cause(step, config, words):
    with pytest.raises(JobError) as failure:
        step.tune(**config)
    for word in words:
        assert word in str(failure.value)
    assert not step.output("best_hyperparameters").exists()
    assert not any(is_alive(built["pid"]) for built in step.noted("built"))


def test_failed_and_diverged_trials_are_never_best(step):
    rows = step.tune(faults={"0": "raise", "1": "-inf", "2": "nan", "3": "nan"})
    assert [row["x"] for row in rows] == [4, 5]
    assert step.best() == {"x": 4}


def test_a_subclass_sees_what_it_would_in_a_serial_search(step):
    rows = step.tune(parallel=1, oracle="own", trials=2, curious=True)
    assert [(seen["scores"], seen["remaining"]) for seen in step.noted("seen")] == [
        ([0.1, 0.1, 0.1], 1),
        ([1.1, 1.1, 0.1], 0),
    ]
    assert rows[0]["layers"] == [64, 32]
    assert (step.output("tuner_results") / "report.html").exists()


def test_two_searches_run_side_by_side(tmp_path, warm):
    steps = [Steps(tmp_path / name) for name in "ab"]
    searches = [
        step.in_background(step.tune, fault="wait", trials=count) for step, count in zip(steps, (2, 3), strict=True)
    ]
    until(lambda: all(step.noted("started") for step in steps))
    for step in steps:
        (step.notes / "go").touch()
    assert [len(search.result()) for search in searches] == [2, 3]
