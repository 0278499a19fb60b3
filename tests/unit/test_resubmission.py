"""When a step submits again, and with what."""

import dataclasses
import json
from pathlib import Path

import pytest
from google.cloud import aiplatform_v1 as api
from tfx.types import Channel, standard_artifacts

from tests.support.searches import Clock
from tests.unit.test_cost import at
from tfx_flock import ConfigError, JobError, Kubernetes, Local, Machine, Tuner, Vertex
from tfx_flock.backends import fallbacks
from tfx_flock.backends import table as backends
from tfx_flock.backends.job import JobState, Status
from tfx_flock.backends.vertex.states import status_of
from tfx_flock.launch.follow import Follower, Next
from tfx_flock.launch.resubmission import GiveUp, decide
from tfx_flock.report import cost, status
from tfx_flock.runtime import orphans
from tfx_flock.storage import notes
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Cause
from tfx_flock.storage.polling import Backoff
from tfx_flock.storage.run import State

SPOT = Vertex(project="p", region="us-central1", image="i", strategy="spot")
KILLED, STOCKOUT, WAITED = Cause.INTERRUPTED, Cause.STOCKOUT, Cause.WAITED_OUT


def choices_taken(endings, choices):
    """Each ending is a cause, and whether its job has saved work. None stands for giving up."""
    history, taken, progress = [], [0], 0
    for cause, has_advanced in endings:
        progress += has_advanced
        history.append(notes.Lost("job", taken[-1], cause, "", progress, 0))
        decision = decide(history, choices)
        taken.append(None if isinstance(decision, GiveUp) else decision.choice)
    return taken[1:]


@pytest.mark.parametrize(
    ("endings", "choices", "taken"),
    [
        ([(STOCKOUT, True)] * 50, 1, [0] * 50),
        ([(KILLED, False)] * 3 + [(KILLED, True)] + [(STOCKOUT, False)] * 4, 1, [0] * 7 + [None]),
        ([(KILLED, True), (STOCKOUT, True), (KILLED, False), (WAITED, False), (STOCKOUT, True)], 3, [0, 1, 1, 2, 0]),
        ([(WAITED, False)], 1, [None]),
        ([(WAITED, False)] * 3, 3, [1, 2, None]),
        ([(STOCKOUT, True), (WAITED, False), (STOCKOUT, False), (STOCKOUT, True)], 2, [1, 0, 0, 1]),
        ([(STOCKOUT, False)] * 9, 6, [1, 2, 3, 4, 5, 0, 1, 2, None]),
    ],
)
def test_which_settings_each_job_gets(endings, choices, taken):
    assert choices_taken(endings, choices) == taken


def test_only_a_second_try_of_the_same_settings_waits():
    lost = notes.Lost("job", 0, STOCKOUT, "", 0, 0)
    assert [decide([lost] * count, 1).pause for count in (1, 2, 3)] == [3, 6, 12]
    assert decide([lost], 2).pause == decide([dataclasses.replace(lost, progress=1)], 1).pause == 0


@pytest.mark.parametrize(
    ("code", "message", "cause"),
    [
        (8, "Resources are insufficient in region: us-central1. Please try a different region.", STOCKOUT),
        (3, "STOCKOUT", STOCKOUT),
        (3, "The replica workerpool1-0 exited with a non-zero status of 143.", KILLED),
        (3, "The replica workerpool0-0 exited with a non-zero status of 1. KeyError: 'stockout'", Cause.PERMANENT),
        (13, "Internal error occurred for the current attempt.", KILLED),
        (5, "The image was not found.", Cause.PERMANENT),
    ],
)
def test_the_cause_of_a_failure_on_vertex(code, message, cause):
    job = api.CustomJob(state=api.JobState.JOB_STATE_FAILED, error={"code": code, "message": message})
    assert status_of(job).cause is cause


def test_only_an_unbroken_wait_for_machines_counts(tmp_path):
    clock = Clock()
    follower = Follower(1e6, 10, Backoff(Location.of(tmp_path), 1), clock, max_wait=25)
    pending, whole, short = Status(JobState.PENDING), Status(JobState.RUNNING), Status(JobState.RUNNING, is_short=True)
    decisions = []
    for seen in (pending, pending, pending, whole, pending, short, short, short):
        clock.now += 10
        follower.on_status(seen)
        decisions.append(follower.decide() is Next.FALL_BACK)
    assert decisions == [False] * 7 + [True]


def tuner(backend):
    return Tuner(Channel(type=standard_artifacts.Examples), module_file="m.py", backend=backend)


def test_fallbacks_are_changes_or_whole_settings_and_survive_json():
    given = ({"strategy": "standard", "chief": Machine(machine_type="big")}, Kubernetes(image="other"))
    settings = dataclasses.replace(SPOT, env={"A": "1"}, timeout=99, fallbacks=given, fallback_after=5)
    _, second, third = fallbacks.choices(backends.parse(settings.to_json()))
    assert (second.strategy, second.chief.machine_type, second.env) == ("standard", "big", {"A": "1"})
    assert (second.fallback_after, third) == (5, Kubernetes(image="other", timeout=99))
    assert (
        tuner(settings).preview() == tuner(dataclasses.replace(settings, fallbacks=[], fallback_after=None)).preview()
    )
    assert "fallback" not in SPOT.to_json()
    lent = fallbacks.choices(fallbacks.with_variables(settings, {"B": "2"}, {}))
    assert [each.env for each in lent] == [{"A": "1"}, {"A": "1"}, {"B": "2"}]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"fallbacks": {"env": {"KEY": "hunter2"}}}, "must be a list"),
        ({"fallbacks": ["us-east1"]}, "must be a list"),
        ({"fallbacks": [{}] * 21}, "up to 20"),
        ({"fallback_after": 60}, "no effect without fallbacks"),
        ({"fallbacks": [{}, {"regoin": "us-east1"}]}, r"fallbacks\[1\].*Did you mean 'region'"),
        ({"fallbacks": [{"region": "us-east1-b"}]}, "not a zone"),
        ({"fallbacks": [{"strategy": "flex_start", "accelerator_type": "NVIDIA_TESLA_T4"}]}, "Flex-start has no"),
        ({"strategy": "flex_start", "accelerator_type": "NVIDIA_L4", "timeout": 14 * 86400}, "7 days at most"),
        ({"fallbacks": [{"trials_per_replica": 2}]}, "same replicas"),
        ({"fallbacks": [{"timeout": 5}]}, "whole step"),
        ({"fallbacks": [Local()]}, "must be a cluster"),
        ({"hourly_price": 1, "fallbacks": [{"strategy": "standard"}]}, "not inherited"),
        ({"hourly_price": 1, "fallbacks": [{"hourly_price": {"other": 2}}]}, r"fallbacks\[0\].*Give each a price"),
    ],
)
def test_a_wrong_fallback_is_refused_when_the_pipeline_is_defined(changes, words):
    with pytest.raises(ConfigError, match=words) as refusal:
        tuner(dataclasses.replace(SPOT, **changes))
    assert "hunter2" not in str(refusal.value)


def test_each_job_is_billed_at_its_own_price_for_its_own_time(tmp_path):
    run = State(Location.of(tmp_path)).new_run("ab")
    for number, (began, machine, price, until) in enumerate(
        [(0, "a", 1, 3600), (4000, "b", 9, 0), (5000, "c", 4, None)], 1
    ):
        with at(began):
            run.submission(number).submitted.write(notes.Submitted("trainer", "T", {}, "host", 1, {machine: 2}, price))
        if until is not None:
            run.submission(number).lost.write(notes.Lost("job", 0, STOCKOUT, "", 0, until))
    run.submission(3).queued.write(notes.Duration(1000))
    assert (cost.spent_before_last_job(run), cost.end_of_money(run, 3)) == (1, 7800)
    with at(7800):
        run.closed.write(notes.Closed("failed", "job"))
    assert cost.of(run, None) == cost.Cost({"a": 2, "b": 0, "c": 1}, 0, 3)


def test_the_first_format_of_a_run_with_several_jobs_is_read():
    place = Path(__file__).parent.parent / "data/jobs-v1"
    step, second = status.describe(State(Location.of(place))), next(place.glob("runs/*/jobs/0002/job.json"))
    assert (step.state, step.cost.money, json.loads(second.read_text())["choice"]) == ("succeeded", 3, 1)
    assert step.lost_jobs == ["customJobs/1 failed: STOCKOUT"]


def test_a_job_ends_once_its_executor_is_silent_while_the_store_answers(tmp_path):
    clock, run = Clock(), State(Location.of(tmp_path)).new_run("ab")
    watch, file = orphans.ExecutorWatch(run, 300, clock), Path(run.executor_heartbeat.place.uri)

    def wait(minutes, beats=False):
        for _ in range(minutes):
            clock.now += 60
            if beats:
                with at(clock.now):
                    run.executor_heartbeat.write(notes.Timed())
            watch.check()

    wait(20, beats=True)
    file.unlink()
    file.symlink_to(file)  # Reading it now fails.
    wait(20)
    file.unlink()
    wait(5)
    with pytest.raises(JobError, match="no sign of life for 300 s"):
        wait(1)
