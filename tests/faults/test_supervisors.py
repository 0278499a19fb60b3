"""Replicas that exist twice, and helpers that keep dying."""

import pytest

from tests.e2e.test_vertex import VERTEX
from tests.faults.test_search import starts
from tests.support.family import ancestor
from tests.support.waiting import is_alive, until
from tfx_flock import JobError, Replicas, Search


def lose_touch(emulator, replica):
    """The service starts a replacement, while the replica that it has given up runs on. Returns the old one."""
    job = emulator._jobs[emulator.jobs[0].name]
    old = job._running.pop(replica)
    job._due[replica] = 0
    return old


@pytest.mark.parametrize("replica", [(0, 0), (1, 0)], ids=["chief", "worker"])
def test_of_two_live_replicas_in_a_search_the_older_stops(step, emulator, replica):
    step.backend = VERTEX
    search = step.in_background(step.tune, faults={"2": "wait", "3": "wait"})
    until(lambda: starts(step)[2] and starts(step)[3])
    old = lose_touch(emulator, replica)
    try:
        assert until(old.exit_code) == 143
    finally:
        old.remove()
    until(lambda: starts(step).total() == 5)
    (step.notes / "go").touch()

    assert [row["x"] for row in search.result()] == list(range(6))
    assert starts(step).total() == 5 + 2


@pytest.mark.parametrize("replica", [(0, 0), (1, 0)], ids=["chief", "worker"])
def test_of_two_live_replicas_in_training_the_older_stops(step, emulator, replica):
    step.backend = VERTEX
    replicas = Replicas(workers=2, max_restarts=1)
    job = step.in_background(step.train, "mishaps", replicas, case="meets_its_peer_after_a_wait")
    until(lambda: step.noted("waiting"))
    old = lose_touch(emulator, replica)
    try:
        assert until(old.exit_code) == 143
    finally:
        old.remove()
    job.result()
    assert (step.result(), len(step.noted("began"))) == (2, 4)


def test_a_heartbeat_that_keeps_dying_ends_the_step_with_the_cause(step):
    search = step.in_background(step.tune, parallel=1, search=Search(lease_timeout=600), faults={"0": "wait"})
    until(lambda: step.noted("started"))
    supervisor, others = ancestor(step.noted("started")[0]["pid"]), {built["pid"] for built in step.noted("built")}
    for _ in range(5):
        (heartbeat,) = until(lambda: [p for p in supervisor.children() if p.pid not in others and is_alive(p.pid)])
        heartbeat.kill()
        others.add(heartbeat.pid)

    with pytest.raises(JobError, match=r"(?s)The heartbeat of chief was killed by SIGKILL.*5 times in a row"):
        search.result()
    assert step.run().log("heartbeat-chief").read().decode().count("SIGKILL") == 5
