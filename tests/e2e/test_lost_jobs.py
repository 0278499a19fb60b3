"""Steps on the emulator whose jobs are lost, refused or never get machines."""

import itertools
import os
import re
import signal
from dataclasses import replace

import pytest

from tests.e2e.test_trainer import reference
from tests.e2e.test_vertex import VERTEX
from tests.support import warm
from tests.support.family import ancestor
from tests.support.waiting import until
from tfx_flock import JobError, Replicas, Search, cli
from tfx_flock.backends import table as backends
from tfx_flock.launch import jobs, launch
from tfx_flock.report import status
from tfx_flock.storage.run import State

SPOT = replace(VERTEX, strategy="spot")


@pytest.fixture(autouse=True)
def never_two_live_jobs(emulator, request):
    yield
    for earlier, later in itertools.pairwise([] if "no_listing" in request.node.name else emulator.jobs):
        assert earlier.end_time <= later.create_time


def strike(step, number):
    os.kill(ancestor(step.noted("started")[-1]["pid"]).pid, number)


def test_a_search_outlives_a_notice_and_a_kill_and_its_logs_span_the_jobs(step, emulator, capsys):
    step.backend = VERTEX
    search = step.in_background(step.tune, parallel=1, faults={"2": "wait"}, talks=True)
    for started, number in ((3, signal.SIGTERM), (4, signal.SIGKILL)):
        until(lambda started=started: len(step.noted("started")) == started and "x is 1" in logs_of(step, capsys))
        strike(step, number)
    until(lambda: len(step.noted("started")) == 5)
    (step.notes / "go").touch()

    assert [row["x"] for row in search.result()] == list(range(6))
    assert [trial["x"] for trial in step.noted("started")] == [0, 1, 2, 2, 2, 3, 4, 5]
    assert set(re.findall(r"x is (\d)", logs_of(step, capsys))) == set("012345")
    described = status.describe(State(step.state))
    assert (described.state, [lost[-4:] for lost in described.lost_jobs]) == ("succeeded", ["143.", "137."])


def logs_of(step, capsys):
    cli.main(["logs", str(step.root)])
    return capsys.readouterr().out


def test_training_goes_on_with_standard_machines_once_spot_has_none(step, emulator):
    step.backend = replace(SPOT, hourly_price=3600, fallbacks=[{"strategy": "standard", "hourly_price": 36000}])
    replicas = Replicas(workers=2, checkpoint_interval=0)
    training = step.in_background(step.train, "linear", replicas, keras="keras", step_seconds=0.1)
    until(lambda: sum(each["name"] == "chief" for each in step.noted("step")) >= 6)
    emulator.run_short("spot")
    emulator.preempt(emulator.jobs[0].name)
    training.result()

    assert [each["weights"] for each in step.noted("weights")] == [reference("keras")] * 2
    assert sum(each["name"] == "chief" for each in step.noted("step")) < 16 + 4
    assert [bool(job.job_spec.scheduling.strategy) for job in emulator.jobs] == [True, False]
    spot, standard = ((job.end_time - job.create_time).total_seconds() for job in emulator.jobs)
    cost = step.outputs["model"][0].get_float_custom_property("cost")
    assert cost == pytest.approx(2 * spot + 20 * standard, abs=spot)


def test_each_kind_of_shortage_leads_to_the_next_fallback(step, emulator):
    others = [{"region": "us-east1"}, {"region": "us-west1"}, {"region": "us-west4"}]
    step.backend = replace(VERTEX, fallbacks=others, fallback_after=1)
    for region, how in (("us-central1", "quota"), ("us-east1", "queue"), ("us-west1", "stockout")):
        emulator.run_short(region, how)

    assert len(step.tune(parallel=1, trials=1)) == 1
    assert [(job.name.split("/")[3], job.state.name[10:]) for job in emulator.jobs] == [
        ("us-east1", "CANCELLED"),
        ("us-west1", "FAILED"),
        ("us-west4", "SUCCEEDED"),
    ]


def test_a_step_gives_up_with_the_cause_and_within_its_timeout(step, emulator):
    emulator.run_short("spot")
    step.backend = SPOT
    with pytest.raises(
        JobError, match=r"Resources are insufficient.*\nThat is 4 jobs in a row that have saved no work"
    ):
        step.tune()
    assert len(emulator.jobs) == 4
    step.execution, step.backend = 2, replace(SPOT, timeout=1)
    with pytest.raises(JobError, match=r"of 1 s leaves no time|after 1 s"):
        step.tune()
    assert len(emulator.jobs) < 8


def test_a_job_that_somebody_has_cancelled_is_not_replaced(step, emulator):
    emulator.run_short("standard", "queue")
    step.backend = VERTEX
    search = step.in_background(step.tune)
    backends.connect(VERTEX).cancel(until(lambda: emulator.jobs)[0].name)
    with pytest.raises(JobError, match="cancelled: CANCELED"):
        search.result()
    assert len(emulator.jobs) == 1


def test_once_the_money_is_spent_another_job_only_publishes(step, emulator, monkeypatch):
    others = [{"region": region, "hourly_price": 1} for region in ("us-east1", "us-west1")]
    step.backend = replace(VERTEX, hourly_price=1, fallbacks=others)
    search = step.in_background(step.tune, parallel=1, search=Search(max_cost=1), faults={"2": "wait"})
    until(lambda: len(step.noted("started")) == 3)
    first = step.run().submitted
    first.write(replace(first.read(), hourly_cost=1e9))
    emulator.run_short("us-central1")
    emulator.run_short("us-east1", "quota")
    strike(step, signal.SIGKILL)

    assert [row["x"] for row in search.result()] == [0, 1]
    assert (len(step.noted("started")), step.ledger().ended.reason) == (3, "max_cost")


def test_an_executor_that_is_killed_between_two_jobs_is_followed_by_one_that_goes_on(step, emulator):
    step.backend = replace(SPOT, fallbacks=[{"strategy": "standard"}])
    emulator.run_short("spot")
    emulator.run_short("standard", "quota")
    executor = warm.start_executor(step.root, step.backend)
    try:
        until(lambda: list(step.root.rglob("0002/job.json")), 200)
    finally:
        executor.kill()
        executor.join(30)
    emulator.run_short("standard", None)

    assert len(step.tune()) == 6
    assert (len(State(step.state).runs()), emulator.jobs[-1].job_spec.scheduling.strategy) == (1, 0)


def test_cancel_reaches_a_later_job_and_a_job_that_was_given_up_ends_by_itself(step, emulator):
    step.backend = replace(SPOT, fallbacks=[{"strategy": "standard"}])
    emulator.run_short("spot")
    emulator.run_short("standard", "queue")
    search = step.in_background(step.tune)
    until(lambda: len(emulator.jobs) == 2)
    with type(emulator)() as elsewhere:
        backends.connect(VERTEX).submit(jobs.job_for(step.run(), launch.shape("Tuner", 1), VERTEX))
        until(lambda: elsewhere.jobs[0].end_time)
        assert "Another job has taken the place" in str(elsewhere.logs(elsewhere.jobs[0].name))

    assert cli.main(["cancel", str(step.root)]) == 0
    with pytest.raises(JobError, match="was cancelled"):
        search.result()
    until(lambda: emulator.jobs[1].state.name == "JOB_STATE_CANCELLED")
    assert (len(emulator.jobs), step.noted("started")) == (2, [])


def test_a_job_can_be_told_not_to_outlive_its_executor(step, emulator, monkeypatch):
    monkeypatch.setenv("TFX_FLOCK_ORPHAN_TIMEOUT", "2")
    executor = warm.start_executor(step.root, VERTEX, parallel=1, fault="wait")
    try:
        until(lambda: step.noted("started"), 200)
    finally:
        executor.kill()
    until(lambda: emulator.jobs[0].end_time)
    assert "no sign of life for 2 s" in next(step.root.rglob("failed.chief.json")).read_text()


def test_a_job_that_no_listing_shows_is_still_billed_and_cancelled(step, emulator, monkeypatch):
    step.backend = replace(SPOT, fallbacks=[{"strategy": "standard"}])
    emulator.run_short("spot")
    executor = warm.start_executor(step.root, step.backend, parallel=1, faults={"2": "wait"})
    try:
        until(lambda: len(step.noted("started")) == 3, 200)
    finally:
        executor.kill()
        executor.join(30)
    emulator.run_short("standard", "queue")
    emulator.preempt(hidden := emulator.jobs[1].name)
    with monkeypatch.context() as patch:
        patch.setattr(emulator, "_list_lag", 1000)
        search = step.in_background(step.tune, parallel=1, faults={"2": "wait"})
        until(lambda: len(emulator.jobs) == 3)
    assert step.run().submission(2).lost.read().billed_until > emulator.jobs[1].create_time.timestamp()

    assert cli.main(["cancel", str(step.root)]) == 0
    assert "was cancelled" in str(search.exception())
    until(lambda: all(job.end_time for job in emulator.jobs))
    assert (emulator.jobs[1].name, emulator.jobs[1].state.name) == (hidden, "JOB_STATE_CANCELLED")
