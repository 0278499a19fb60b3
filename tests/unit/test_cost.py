"""Machine time, on recorded and injected clocks."""

from unittest import mock

import pytest

from tests.support.searches import Driver, ListScheduler
from tfx_flock import Kubernetes, ReductionServer, Resources, Vertex
from tfx_flock.backends import table as backends
from tfx_flock.backends.job import JobState, Status
from tfx_flock.launch import launch
from tfx_flock.launch.follow import Follower
from tfx_flock.report import cost
from tfx_flock.storage import notes
from tfx_flock.storage.location import Location
from tfx_flock.storage.polling import Backoff
from tfx_flock.storage.run import State
from tfx_flock.storage.signals import Signal


def at(seconds):
    return mock.patch("time.time", return_value=seconds)


def queued_for_an_hour(folder, began):
    run = State(Location.of(folder)).new_run("ab")
    with at(began - 3600):
        run.submitted.write(notes.Submitted("tuner", "Tuner", {}, "host", 1, {"small": 2, "large": 1}, 360.0))
    run.submission(1).queued.write(notes.Duration(3600))
    return run


def test_a_queue_and_a_late_executor_cost_nothing(tmp_path):
    run = queued_for_an_hour(tmp_path, 10_000)
    for generation in (0, 1):
        run.trained(generation).write(notes.Duration(450))
    with at(10_000 + 1740):
        run.signal(Signal.FINISHED)
    with at(99_000):
        run.closed.write(notes.Closed("succeeded", "job"))
    assert cost.of(run, None) == cost.Cost({"small": 1.0, "large": 0.5}, 0.5, 180.0)


def test_a_search_publishes_its_best_when_its_money_has_run_out(tmp_path):
    until = cost.end_of_money(queued_for_an_hour(tmp_path, 990), 3.0)
    search = Driver(tmp_path, ListScheduler(9), money_lasts_until=until)
    search.ask("a/1")
    search.finish("a/1", 0.5)
    search.ask("a/1")
    search.wait(19, ["a/1"])
    assert search.ledger.ended is None
    search.wait(1, ["a/1"])
    assert (search.ledger.ended.reason, search.coordinator.failure()) == ("max_cost", None)


def test_only_time_without_machines_counts_as_queued(tmp_path):
    now, taken = [0.0], 0.0
    follower = Follower(1e6, 10, Backoff(Location.of(tmp_path), 1), lambda: now[0])
    for is_queued in [True] * 9 + [False] * 5:
        now[0] += 10
        follower.on_status(Status(JobState.PENDING, is_queued=is_queued))
        taken += follower.take_queued_seconds()
    assert taken == 90


GPUS = {
    "accelerator_type": "NVIDIA_L4",
    "accelerator_count": 2,
    "reduction_server": ReductionServer(image="r", count=4),
}


@pytest.mark.parametrize(
    ("settings", "machines"),
    [
        (
            Vertex(project="p", region="us-central1", image="i", machine_type="g2-standard-24", **GPUS),
            {"g2-standard-24+2xNVIDIA_L4": 3, "n1-highcpu-16": 4},
        ),
        (Kubernetes(image="i", worker=Resources(cpu=4, memory="8Gi", gpus=1)), {"pod": 1, "cpu=4,memory=8Gi,gpu=1": 2}),
    ],
)
def test_every_machine_of_a_job_is_counted(settings, machines):
    assert backends.connect(settings).machines(launch.shape("Trainer", 3)) == machines
