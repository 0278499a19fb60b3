import random
import time

import pytest

from tests.support.searches import Driver, ListScheduler, report
from tfx_flock import JournalError, Search
from tfx_flock.search.events import TrialStatus
from tfx_flock.search.journal import Deposed
from tfx_flock.search.messages import Save
from tfx_flock.search.scheduler_queue import make_calls


def test_a_silent_worker_loses_its_trial_and_a_busy_one_keeps_it(tmp_path):
    search = Driver(tmp_path)
    silent, busy = search.ask("a/1"), search.ask("b/1")
    search.wait(60, alive=["b/1"])
    assert silent.status is TrialStatus.RUNNING
    search.wait(900, alive=["b/1"])

    assert search.ask("c/1") is silent
    assert search.ledger.leases["b/1"] is busy
    assert search.coordinator.heartbeat(["a/1", "b/1"], {}) == ["a/1"]
    assert not search.coordinator.finish(report("a/1", silent.id, 1, loss=-9))
    search.coordinator.save(Save("a/1", silent.id, 1, "stale.zip"))
    assert silent.checkpoint is None
    search.finish("c/1", 5.0)
    assert silent.score == 5.0


@pytest.mark.parametrize(
    ("workers", "lease", "seconds"), [(4, 60, 1), (4, 2, 0.4), (500, 60, 10), (500, 10, 2), (1000, 60, 12)]
)
def test_a_crowd_beats_less_often_but_five_times_in_a_lease(tmp_path, workers, lease, seconds):
    coordinator = Driver(tmp_path, search=Search(lease_timeout=lease)).coordinator
    for number in range(workers):
        coordinator.enrol(f"w{number}/1")
    assert coordinator.heartbeat_interval == seconds


def test_a_coordinator_that_was_itself_frozen_blames_no_worker(tmp_path):
    search = Driver(tmp_path)
    search.ask("a/1")
    search.clock.now += 500
    search.coordinator.tick()
    assert "a/1" in search.ledger.leases


def test_a_coordinators_absence_does_not_count_against_a_trials_time(tmp_path):
    first = Driver(tmp_path, search=Search(trial_timeout=600))
    first.ask("a/1")
    first.clock.now += 700
    restarted = Driver(tmp_path, search=Search(trial_timeout=600), clock=first.clock)
    restarted.wait(1)
    assert restarted.finish("a/1")
    with pytest.raises(Deposed) as deposed:
        first.finish("a/1")
    assert deposed.value.successor == "run-1"


@pytest.mark.parametrize("settings", [Search(trial_timeout=30), Search(timeout=30), Search(lease_timeout=30)])
def test_a_restarted_coordinator_still_has_a_worker_killed_whose_trial_is_void(tmp_path, settings):
    first = Driver(tmp_path, search=settings)
    first.ask("a/1")
    first.wait(31, alive=["a/1"] if settings.lease_timeout > 30 else [])
    first.flush()

    restarted = Driver(tmp_path, search=settings, clock=first.clock)
    assert restarted.coordinator.heartbeat(["a/1", "b/1"], {}) == ["a/1"]
    restarted.ask("a/1")
    assert restarted.coordinator.heartbeat(["a/1"], {}) == [], "it has let go of that trial by itself"


def test_repeated_calls_count_once(tmp_path):
    scheduler = ListScheduler()
    search = Driver(tmp_path, scheduler)
    assert search.ask("a/1") is search.ask("a/1")
    assert [search.coordinator.finish(report("a/1", "0", 1, loss)) for loss in (0.1, 0.9)] == [True, True]
    search.think()
    assert (scheduler.settled, search.ledger.best.score) == (["0"], 0.1)


def test_a_replacement_takes_over_at_once_and_the_replaced_stays_out(tmp_path):
    search = Driver(tmp_path)
    assert search.ask("a/1") is search.ask("a/2")
    assert not search.coordinator.enrol("a/1")


def test_a_trial_that_always_kills_its_worker_fails_and_the_search_goes_on(tmp_path):
    search = Driver(tmp_path, max_consecutive_errors=1)
    for life in range(3):
        trial = search.ask(f"a/{life}")
        search.coordinator.heartbeat([], {f"a/{life}": "was killed by SIGSEGV"})
    assert search.ask("a/3").id == "1"
    assert (trial.id, trial.status, "SIGSEGV" in trial.message) == ("0", TrialStatus.FAILED, True)


@pytest.mark.parametrize(("outcome", "attempts"), [("error", 3), ("rejected", 1)])
def test_the_tuners_retry_and_failure_settings_hold(tmp_path, outcome, attempts):
    search = Driver(tmp_path, ListScheduler(9), max_retries=2, max_consecutive_errors=2)
    while search.ask("a/1"):
        search.finish("a/1", outcome=outcome, message="Traceback: boom")
    assert [len(trial.attempts) for trial in search.ledger.trials.values()] == [attempts] * 2
    assert search.ledger.ended.reason == "consecutive_failures"
    assert "Traceback: boom" in search.coordinator.failure()


@pytest.mark.parametrize(
    ("settings", "reason", "fails"),
    [
        (Search(timeout=30), "timeout", False),
        (Search(target_score=1.0), "target_score", False),
        (Search(trial_timeout=30, max_failed_trials=0), "max_failed_trials", True),
    ],
)
def test_budgets(tmp_path, settings, reason, fails):
    search = Driver(tmp_path, search=settings)
    search.ask("a/1"), search.ask("b/1")
    search.finish("a/1", 1.0)
    search.wait(31, alive=["a/1", "b/1"])
    assert (search.ledger.ended.reason, bool(search.coordinator.failure())) == (reason, fails)
    assert search.coordinator.heartbeat(["a/1", "b/1"], {}) == ["b/1"]
    assert search.ask("a/1") is None


def test_a_restart_does_not_renew_the_time_budget_but_a_new_run_does(tmp_path):
    first = Driver(tmp_path, search=Search(timeout=30))
    first.ask("a/1")
    first.wait(20, alive=["a/1"])
    for run, has_ended in (("run-1", True), ("run-2", False)):
        later = Driver(tmp_path, search=Search(timeout=30), run=run, clock=first.clock)
        later.wait(15)
        later.flush()
        assert bool(later.ledger.ended) == has_ended
    assert later.ask("a/2").id == "0"


def test_a_search_that_no_worker_joins_ends(tmp_path):
    search = Driver(tmp_path, search=Search(startup_timeout=10))
    search.wait(11)
    assert "No worker has asked" in search.coordinator.failure()


def test_a_pruned_trial_never_beats_a_completed_one(tmp_path):
    search = Driver(tmp_path)
    for loss, outcome in ((0.1, "pruned"), (0.9, "completed")):
        search.ask("a/1")
        search.finish("a/1", loss, outcome)
    assert [trial.id for trial in search.ledger.ranked()] == [search.ledger.best.id] == ["1"]


def test_a_superseded_checkpoint_is_deleted_and_the_latest_is_handed_on(tmp_path):
    search = Driver(tmp_path)
    search.ask("a/1")
    (tmp_path / "checkpoints").mkdir()
    users = ["0-9-final.zip", "2024-1-final.zip", "model.zip", "my_model.weights.h5"]
    for name in ("0-1-step1.zip", "0-1-step2.zip", "0-1-final.zip", *users):
        (tmp_path / "checkpoints" / name).touch()
    for name in ("0-1-step1.zip", "0-1-step2.zip"):
        search.coordinator.save(Save("a/1", "0", 1, name))
    assert search.ask("a/2").checkpoint == "0-1-step2.zip"
    search.session.close()
    assert sorted(file.name for file in (tmp_path / "checkpoints").iterdir()) == ["0-1-step2.zip", *users]


def test_a_refused_search_does_not_depose_the_running_one(tmp_path):
    running = Driver(tmp_path, data={"train": "a"})
    running.ask("a/1")
    with pytest.raises(JournalError, match="input train: was a, now b"):
        Driver(tmp_path, data={"train": "b"})
    assert running.finish("a/1")


def test_a_slow_scheduler_works_ahead_of_busy_workers(tmp_path):
    search = Driver(tmp_path, ListScheduler(9))
    search.ask("a/1")
    queue, propose = search.session.queue, search.session.scheduler.suggest
    assert queue.next_calls(idle_workers=0) == []
    queue.done(propose(), seconds=2)
    search.coordinator.enrol("b/1")
    search.coordinator.assign("b/1")
    assert queue.next_calls(idle_workers=0) == [propose] * 2


def test_many_idle_workers_are_served_in_one_batch_after_the_first_trial(tmp_path):
    search = Driver(tmp_path, ListScheduler(9))
    search.coordinator.enrol("a/1")
    queue, propose = search.session.queue, search.session.scheduler.suggest
    assert queue.next_calls(idle_workers=5) == [propose]
    queue.done(propose(), seconds=0)
    assert queue.next_calls(idle_workers=5) == [propose] * 4


def test_a_batch_stops_at_a_refusal_or_a_slow_question():
    def slow():
        time.sleep(0.03)
        return "slow"

    assert [event for event, _ in make_calls([lambda: None, slow])] == [None]
    assert [event for event, _ in make_calls([slow, slow])] == ["slow"]


@pytest.mark.parametrize("seed", range(40))
def test_the_order_in_which_trials_end_never_changes_whether_a_search_fails(tmp_path, seed):
    chance = random.Random(seed)
    raises = [chance.random() < 0.55 for _ in range(9)]
    search = Driver(tmp_path, ListScheduler(9))
    while busy := [worker for worker in ("a/1", "b/1", "c/1", "d/1") if search.ask(worker)]:
        worker = chance.choice(busy)
        search.finish(worker, outcome="rejected" if raises[int(search.ledger.leases[worker].id)] else "completed")
    assert bool(search.coordinator.failure()) == ("111" in "".join(str(int(each)) for each in raises))


@pytest.mark.parametrize(("loss", "reason"), [(0.5, "target_score"), (2.0, "consecutive_failures")])
def test_later_failures_wait_for_a_trial_that_may_reach_the_target(tmp_path, loss, reason):
    search = Driver(tmp_path, ListScheduler(9), Search(target_score=1.0))
    search.ask("slow/1")
    while search.ask("a/1"):
        search.finish("a/1", outcome="rejected")
    assert (len(search.ledger.trials), search.ledger.ended) == (4, None)
    search.finish("slow/1", loss)
    assert search.ledger.ended.reason == reason


def test_a_wait_for_the_store_is_left_out_of_that_trials_time_alone(tmp_path):
    search = Driver(tmp_path, search=Search(trial_timeout=10))
    held, other = search.ask("a/1"), search.ask("b/1")
    for _ in range(20):
        search.coordinator.hold(["a/1"])
        search.wait(1, alive=["a/1", "b/1"])
    search.wait(10, alive=["a/1"])
    assert (held.status, other.status) == (TrialStatus.RUNNING, TrialStatus.FAILED)
    search.wait(1, alive=["a/1"])
    assert held.status is TrialStatus.FAILED
