"""Stopping one trial, and raising a search's limits, by hand."""

import shutil
from pathlib import Path

import keras_tuner
import pytest

from tests.support.scheduling import points, run, run_one, scheduler
from tests.support.searches import Driver, ListScheduler, report
from tests.support.spaces import oracle, wide
from tfx_flock import Search, load_search
from tfx_flock.report import sources
from tfx_flock.search.events import EndReason, TrialStatus
from tfx_flock.search.messages import Progress

pytestmark = pytest.mark.usefixtures("mended")


def random_search(max_trials, **options):
    return scheduler(oracle(keras_tuner.oracles.RandomSearchOracle, wide, max_trials=max_trials, seed=1), **options)


@pytest.mark.parametrize("options", [{}, {"sampler": "qmc"}, {"pruner": "asha"}], ids=str)
def test_raised_trials_give_the_longer_search_through_a_restart_and_a_new_run(tmp_path, options):
    calm = run(tmp_path / "calm", random_search(14, **options), wide)

    search = run(tmp_path, random_search(9, **options), wide, stop_after=4)
    search.coordinator.extend("max_trials", 14)
    for _ in range(3):
        search.ask("w0/1")
        run_one(search, "w0/1", wide, 0)
    run(tmp_path, random_search(9, **options), wide, stop_after=4)
    retried = run(tmp_path, random_search(9, **options), wide, run="run-2")
    assert points(retried) == points(calm)
    assert list(map(int, retried.ledger.trials)) == list(range(14))


def test_a_setting_that_the_user_has_changed_since_wins(tmp_path):
    search = run(tmp_path, random_search(3), wide, stop_after=1)
    search.coordinator.extend("max_trials", 50)
    search.ask("w0/1")
    assert len(points(run(tmp_path, random_search(5), wide, run="run-2"))) == 5


def test_trials_can_be_raised_while_the_last_one_runs(tmp_path):
    search = Driver(tmp_path, ListScheduler(1))
    search.ask("a/1")
    assert search.ask("b/1") is None
    search.coordinator.extend("max_trials", 2)
    assert search.ask("b/1").id == "1"


def test_raised_time_outlasts_a_restart_and_cannot_be_lowered(tmp_path):
    first = Driver(tmp_path, search=Search(timeout=30))
    first.coordinator.extend("timeout", 100)
    first.coordinator.extend("timeout", 50)
    first.ask("a/1")
    restarted = Driver(tmp_path, search=Search(timeout=30), clock=first.clock)
    restarted.wait(99, ["a/1"])
    assert not restarted.ledger.ended
    restarted.wait(1, ["a/1"])
    assert restarted.ledger.ended.reason is EndReason.TIMEOUT


def test_a_raised_budget_goes_before_the_finalists(tmp_path):
    search = Driver(tmp_path, ListScheduler(99), Search(budget=2, confirm=2))
    for _ in range(3):
        search.ask("a/1")
        search.finish("a/1")
    assert (len(search.ledger.trials), len(search.ledger.repeats)) == (2, 4)
    search.coordinator.extend("budget", 4)
    while search.ask("a/1"):
        search.finish("a/1", 1 / len(search.ledger.trials))
    assert (len(search.ledger.trials), search.ledger.ended.reason) == (4, EndReason.BUDGET)
    assert {standing.trial for standing in search.ledger.standings} >= {"2", "3"}


@pytest.mark.parametrize("options", [{}, {"sampler": "tpe", "pruner": "median"}, {"sampler": "auto", "pruner": "auto"}])
@pytest.mark.parametrize("is_waiting", [False, True])
def test_a_stopped_trial_is_no_failure_and_never_runs_again(tmp_path, options, is_waiting):
    limits = {"search": Search(max_failed_trials=0), "max_retries": 3, "max_consecutive_errors": 1}
    search = Driver(tmp_path, random_search(4, **options), **limits)
    trial, lease = search.ask("a/1"), search.lease("a/1")
    search.coordinator.progress(Progress(*lease, 1, -99.0))
    if is_waiting:
        search.coordinator.leave("a/1")
    search.coordinator.stop_trial(trial.id)
    assert is_waiting or search.coordinator.heartbeat(["a/1"], {}) == ["a/1"]
    assert not search.coordinator.finish(report(*lease, loss=-99))
    search.flush()

    given = Driver(tmp_path, random_search(4, **options), run="run-2", **limits).ask("b/1")
    assert given is None or given.id != trial.id
    resumed = run(tmp_path, random_search(4, **options), wide, run="run-3", **limits).ledger
    assert [each.status for each in resumed.trials.values()] == [TrialStatus.STOPPED, *[TrialStatus.COMPLETED] * 3]
    assert resumed.ended.reason is EndReason.COMPLETED


def test_a_trial_that_has_its_result_is_not_stopped(tmp_path):
    search = Driver(tmp_path)
    trial = search.ask("a/1")
    search.finish("a/1")
    search.coordinator.stop_trial(trial.id)
    assert (trial.must_stop, trial.status) == (False, TrialStatus.COMPLETED)


def test_a_stored_journal_with_both_commands_opens_and_resumes(tmp_path):
    state = shutil.copytree(Path(__file__).parent.parent / "data/steered-v1", tmp_path / "state")
    assert list(load_search(state).status) == ["stopped", "completed"]
    assert sources.search(state).ledger.limit("timeout") == 7200
    assert len(points(run(state, random_search(3), wide, search=Search(timeout=3600), run="run-2"))) == 10


def test_hyperband_takes_a_stopped_trial_for_a_loser_and_goes_on_to_its_last_rounds(tmp_path):
    def rounds(search):
        return sorted((point["tuner/bracket"], point["tuner/round"]) for point in points(search))

    def hyperband():
        return scheduler(oracle(keras_tuner.oracles.HyperbandOracle, wide, max_epochs=9, seed=1))

    search = Driver(tmp_path, hyperband())
    search.coordinator.stop_trial((stopped := search.ask("a/1")).id)
    search.think()
    search.flush()
    search = run(tmp_path, hyperband(), wide)
    assert rounds(search) == rounds(run(tmp_path / "calm", hyperband(), wide))
    assert stopped.id not in [point.get("tuner/trial_id") for point in points(search)]
