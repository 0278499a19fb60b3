"""Real processes dying, freezing and misbehaving under a search."""

import collections
import os
import shutil
import signal
import time

import pytest
from tfx.dsl.io import filesystem_registry

from tests.support.family import ancestor
from tests.support.slow_store import SlowStore
from tests.support.steps import MODULES, write_examples
from tests.support.waiting import is_alive, until
from tfx_flock import JobError, Search, Vertex, replica
from tfx_flock.runtime import crashes
from tfx_flock.search.events import TrialStatus


def starts(step):
    return collections.Counter(trial["x"] for trial in step.noted("started"))


def coordinators(step):
    return [built["pid"] for built in step.noted("built") if built["is_chief"]]


@pytest.fixture(params=["disk", "object store"])
def directory(request, tmp_path, monkeypatch):
    if request.param == "disk":
        return str(tmp_path / "state")
    (tmp_path / "store").mkdir()
    monkeypatch.setenv("TEST_SLOW_STORE", str(tmp_path / "store"))
    filesystem_registry.DEFAULT_FILESYSTEM_REGISTRY.register(SlowStore, priority=0)
    return "slow://bucket/state"


@pytest.mark.parametrize(
    ("directory", "number"), [("object store", signal.SIGKILL), ("disk", signal.SIGSTOP)], indirect=["directory"]
)
def test_workers_deliver_what_they_hold_to_a_restarted_coordinator(step, directory, number):
    settings = Search(directory=directory, lease_timeout=4)
    search = step.in_background(step.tune, search=settings, oracle="own", faults={"2": "wait", "3": "wait"})
    until(lambda: starts(step)[2] and starts(step)[3])
    os.kill(coordinators(step)[0], number)
    (step.notes / "go").touch()

    assert [row["x"] for row in search.result()] == list(range(6))
    assert starts(step) == dict.fromkeys(range(6), 1)
    assert len(coordinators(step)) == 2


def test_workers_that_die_while_the_coordinator_is_away_are_no_fault_of_tuner_fn(step):
    def workers():
        return [built["pid"] for built in step.noted("built") if not built["is_chief"]]

    search = step.in_background(step.tune, parallel=1, faults={"2": "wait once"})
    until(lambda: (step.notes / "fault-2").exists())
    os.kill(coordinators(step)[0], signal.SIGSTOP)
    for deaths in range(1, crashes.MAX_IN_A_ROW + 2):
        until(lambda deaths=deaths: len(workers()) == deaths)
        time.sleep(1)  # For tuner_fn to return.
        os.kill(workers()[-1], signal.SIGKILL)
    until(lambda: search.done() or len(workers()) > deaths)
    if not search.done():
        os.kill(coordinators(step)[0], signal.SIGCONT)
    assert [row["x"] for row in search.result()] == list(range(6))


def test_a_killed_replica_carries_on_and_only_trials_in_flight_run_again(step):
    search = step.in_background(step.tune, faults={"2": "wait once", "3": "wait once"})
    until(lambda: (step.notes / "fault-2").exists() and (step.notes / "fault-3").exists())
    ancestor(coordinators(step)[0]).kill()
    assert len(search.result()) == 6
    assert starts(step) == {0: 1, 1: 1, 2: 2, 3: 2, 4: 1, 5: 1}


@pytest.mark.parametrize("target", [None, (0, 0), (1, 0)], ids=["whole job", "primary", "other replica"])
def test_a_search_survives_preemption(step, emulator, target):
    step.backend = Vertex(project="demo", region="us-central1", image="image", strategy="spot")
    search = step.in_background(step.tune, faults={"2": "wait", "3": "wait"})
    until(lambda: starts(step)[2] and starts(step)[3])
    emulator.preempt(emulator.jobs[0].name, target)
    until(lambda: starts(step).total() > 4)
    (step.notes / "go").touch()
    assert len(search.result()) == 6
    assert starts(step).total() == (7 if target else 8)


def test_a_retried_step_resumes_after_its_outputs_were_deleted(step):
    search = step.in_background(step.tune, faults={"2": "wait once", "3": "wait once"})
    until(lambda: (step.notes / "fault-2").exists() and (step.notes / "fault-3").exists())
    ancestor(coordinators(step)[0], 2).kill()
    assert len(search.result()) == 6
    shutil.rmtree(step.output("best_hyperparameters"))
    assert len(step.tune()) == 6
    assert (starts(step).total(), step.best()) == (8, {"x": 0})


def test_a_new_run_extends_a_search_unless_its_data_or_space_has_changed(step):
    search = Search(directory=str(step.root / "state"))
    step.tune(search=search, trials=3, declare_late=True)
    step.execution, step.inputs = 2, {"examples": [write_examples(step.root / "reshuffled", range(7, -1, -1))]}
    assert len(step.tune(search=search, trials=11, declare_late=True)) == 11
    assert starts(step) == dict.fromkeys(range(11), 1)

    with pytest.raises(JobError, match=r"x: was Int\(max_value=99.*now Int\(max_value=50"):
        step.tune(search=search, trials=13, declare_late=True, high=50)
    assert len(step.ledger().ranked()) == 11
    step.inputs = {"examples": [write_examples(step.root / "changed", range(1, 9))]}
    with pytest.raises(JobError, match="input train examples: was 8 records"):
        step.tune(search=search, trials=11, declare_late=True)


def test_frozen_crashing_and_busy_workers(step):
    faults = {"0": "freeze once", "1": "segfault", "2": "hold the GIL", "3": "raise once"}
    rows = step.tune(parallel=3, search=Search(lease_timeout=2.5), faults=faults, retries=1)

    assert [row["x"] for row in rows] == [0, 2, 3, 4, 5]
    assert starts(step) == {0: 2, 1: 3, 2: 1, 3: 2, 4: 1, 5: 1}
    assert "SIGSEGV" in step.ledger().trials["1"].message
    assert not any(is_alive(trial["pid"]) for trial in step.noted("started"))


def test_a_lone_worker_whose_memory_has_grown_is_replaced_only_once_little_is_left(step):
    assert len(step.tune(parallel=1, faults={"1": "leak", "2": "leak on a full machine"})) == starts(step).total() == 6
    pids = [trial["pid"] for trial in step.noted("started")]
    assert pids == [pids[0]] * 3 + [pids[3]] * 3
    assert pids[0] != pids[3]


def test_a_replica_that_arrives_after_the_end_exits_with_0(step):
    step.tune(trials=1)
    built = step.noted("built")
    assert replica.main([step.run().invocation.place.uri]) == 0
    assert step.noted("built") == built


@pytest.mark.parametrize(
    ("search", "reason", "statuses"),
    [
        (Search(timeout=5), "timeout", {"completed", "waiting"}),
        (Search(trial_timeout=2), "completed", {"completed", "failed"}),
    ],
)
def test_a_time_budget_ends_a_stuck_trial_and_publishes_the_best_so_far(step, search, reason, statuses):
    assert len(step.tune(search=search, faults={"0": "wait"})) == 5
    ledger = step.ledger()
    assert (ledger.ended.reason, {trial.status for trial in ledger.trials.values()}) == (reason, statuses)
    assert step.best() == {"x": 1}


def test_overwrite_and_a_hard_coded_directory_damage_nothing(step):
    precious = step.root / "shared/untitled_project/precious"
    precious.parent.mkdir(parents=True)
    precious.touch()
    assert len(step.tune(directory=str(step.root / "shared"), search=Search(directory=str(precious.parent)))) == 6
    assert precious.exists()


@pytest.mark.parametrize(
    ("directory", "keras"), [("object store", "keras"), ("disk", "tf_keras")], indirect=["directory"]
)
def test_an_interrupted_trial_continues_from_its_last_saved_epoch(step, directory, keras):
    config = {"keras": keras, "tuner": "RandomSearch", "options": {"max_trials": 1}, "epochs": 4}
    (resumed,) = step.tune(
        "keras_search", 1, Search(directory=directory, checkpoint_interval=0), die_at_epoch=2, **config
    )
    assert [epoch["epoch"] for epoch in step.noted("epoch")] == [0, 1, 2, 3]
    assert (len(step.ledger().trials["0"].curve), (step.state / "checkpoints").names()) == (4, [])

    step.execution = 2
    assert step.tune("keras_search", 1, **config) == [resumed], "the optimizer's momentum was restored too"


@pytest.mark.parametrize("directory", ["object store"], indirect=True)
def test_hyperband_runs_on_an_object_store(step, directory):
    options = {"max_epochs": 2, "factor": 2}
    rows = step.tune(
        "keras_search", search=Search(directory=directory), keras="keras", tuner="Hyperband", options=options
    )
    assert any("tuner/trial_id" in row for row in rows)
    assert {trial.status for trial in step.ledger().trials.values()} == {TrialStatus.COMPLETED}
    assert (step.state / "checkpoints").names() == []


@pytest.mark.parametrize("fault", ["hold", "segfault", "raise"])
def test_a_grid_tries_each_point_once_however_a_trial_that_declares_more_ends(step, fault):
    (step.root / "model.py").write_text("""
import types, keras_tuner, toy_search, witness
class Grid(keras_tuner.GridSearch):
    def run_trial(self, trial, config):
        hp = trial.hyperparameters
        size = hp.Choice("size", [1, 2])
        with hp.conditional_scope("size", [2]):
            depth = hp.Int("depth", 1, 3, step=1) if size == 2 else 0
        witness.note(config, "tried", point=[size, depth])
        if depth < 2:
            toy_search.misbehave(config["fault"], config, size)
        return size + depth
def tuner_fn(fn_args):
    return types.SimpleNamespace(tuner=Grid(), fit_kwargs={"config": fn_args.custom_config})
""")
    for name in ("toy_search.py", "witness.py"):
        shutil.copy(MODULES / name, step.root)
    search = Search(trial_timeout=0.7 if fault == "hold" else None, max_crashes_per_trial=1)
    step.tune(parallel=1, search=search, properties={"module_file": str(step.root / "model.py")}, fault=fault)
    assert [noted["point"] for noted in step.noted("tried")] == [[1, 0], [2, 1], [2, 2], [2, 3]]
    assert step.best() == {"size": 2, "depth": 2}


def test_a_grid_varies_what_a_trial_would_have_declared_had_it_not_ended(step):
    (step.root / "model.py").write_text("""
import types, keras_tuner
class Grid(keras_tuner.GridSearch):
    def run_trial(self, trial):
        return -1 / trial.hyperparameters.Choice("size", [0, 1]) - trial.hyperparameters.Boolean("is_deep")
def tuner_fn(fn_args):
    return types.SimpleNamespace(tuner=Grid(), fit_kwargs={})
""")
    step.tune(parallel=1, properties={"module_file": str(step.root / "model.py")})
    points = [
        (trial.values.get("size", 0), trial.values.get("is_deep", False)) for trial in step.ledger().trials.values()
    ]
    assert sorted(points) == [(0, False), (0, True), (1, False), (1, True)]


@pytest.mark.parametrize("keeps_its_oracle", [False, True])
def test_a_lowered_limit_holds_at_once_and_outlives_its_worker(step, keeps_its_oracle):
    config = {"faults": {"2": "leak on a full machine"}, "lowers_limit_at": 2, "keeps_its_oracle": keeps_its_oracle}
    assert len(step.tune(parallel=1, **config)) == starts(step).total() == 3
