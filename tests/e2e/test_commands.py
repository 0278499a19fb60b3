"""`status`, `logs`, `report`, `cancel` and `load_search`, on running, finished and failed steps."""

import json
import os
import re
import signal

import pytest

from tests.e2e.test_vertex import VERTEX
from tests.support.waiting import is_alive, until
from tests.unit.test_cluster import tfx_flock
from tfx_flock import JobError, Local, Search, load_search
from tfx_flock.backends import table as backends
from tfx_flock.launch import jobs, launch
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Submitted
from tfx_flock.storage.run import State


def as_json(*words):
    done = tfx_flock(*map(str, words), "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_finished_search(step, tmp_path_factory, capfd):
    elsewhere = tmp_path_factory.mktemp("state")
    step.tune(search=Search(directory=str(elsewhere)), faults={"0": "raise", "5": "nan"}, steps=2)
    results = step.output("tuner_results")

    assert "6/6 trials done, 1 diverged, 1 failed | best loss 1.1 | ended" in capfd.readouterr().err
    assert (results / "report.html").stat().st_size > 10**6
    assert len(os.listdir(results / "tensorboard")) == 7
    for (artifact,) in step.outputs.values():
        assert artifact.get_float_custom_property("best_score") == 1.1
        assert [artifact.get_int_custom_property(f"trials{kind}") for kind in ("", "_completed", "_failed")] == [
            6,
            4,
            1,
        ]
        assert artifact.get_float_custom_property("worker_hours") > 0
        assert artifact.get_string_custom_property("job_name") == f"local-{step.run().key}"
    for path in (elsewhere, step.root, results):
        (status,) = as_json("status", path)
        assert (status["state"], status["search"]["best"]["values"]) == ("succeeded", {"x": 1})
        frame = load_search(path)
        assert list(frame["params.x"]) == list(range(6))
        assert list(frame["status"]) == ["failed", *["completed"] * 4, "diverged"]
    assert (frame["score"][1], "ZeroDivisionError" in frame["error"][0]) == (1.1, True)
    assert "ZeroDivisionError" in tfx_flock("logs", str(step.root)).stdout
    assert list(as_json("logs", step.root, "worker-1", "--tail", 1)) == ["worker-1"]
    assert "chief, worker-0, worker-1" in tfx_flock("logs", str(step.root), "worker-7").stderr
    assert as_json("cancel", step.root) == {"cancelled": []}


@pytest.mark.parametrize("backend", [None, VERTEX], ids=["local", "vertex"])
def test_a_running_search_is_seen_and_cancelled(step, emulator, backend):
    step.backend = backend
    search = step.in_background(step.tune, faults={"2": "wait", "3": "wait"})
    until(lambda: len(step.noted("started")) == 4 and len(step.ledger().ranked()) == 2)

    (status,) = as_json("status", step.root)
    assert (status["state"], status["search"]["busy_workers"], status["search"]["trials"]["completed"]) == (
        "running",
        2,
        2,
    )
    assert as_json("report", step.root, "-o", step.root) == {"report": str(step.root / "report.html")}
    assert as_json("cancel", step.root) == {"cancelled": [step.state.uri]}
    with pytest.raises(JobError, match="was cancelled"):
        search.result()
    until(lambda: not any(is_alive(trial["pid"]) for trial in step.noted("started")))
    assert tfx_flock("status", str(step.root)).stdout.startswith("Tuner: cancelled")


def test_a_search_is_followed_and_stopped_with_its_best_so_far(step):
    search = step.in_background(step.tune, faults={"0": "wait", "1": "hold", "3": "hold"}, talks=True)
    until(lambda: len(step.noted("started")) == 2)
    assert "no completed trial to publish yet" in tfx_flock("stop", str(step.root)).stderr
    early = tfx_flock("logs", str(step.root), "--trial", "2")
    assert (early.returncode, early.stderr) == (0, "Trial 2 has no output yet.\n")
    following = step.in_background(tfx_flock, "logs", str(step.root), "--trial", "2", "--follow")
    (step.notes / "go").touch()
    until(lambda: len(step.noted("started")) == 4 and len(step.ledger().ranked()) == 2)

    (stopped,) = as_json("stop", step.root)["stopped"]
    assert (stopped["state"], stopped["search"]["end_reason"]) == ("succeeded", "stopped")
    assert [row["x"] for row in search.result()] == [0, 2]
    for said in (following.result(60).stdout, *as_json("logs", step.root, "--trial", 2).values()):
        assert re.findall(r"x is \d", said) == ["x is 2"]
    assert "no such trial" in tfx_flock("logs", str(step.root), "--trial", "9").stderr
    assert as_json("stop", step.root) == {"stopped": []}


def test_a_search_is_steered_and_keeps_to_it_when_its_coordinator_dies(step):
    search = step.in_background(step.tune, search=Search(timeout=3000), faults={"0": "hold", "2": "wait"}, trials=3)
    until(lambda: len(step.noted("started")) == 3 and len(step.ledger().leases) == 2 == len(step.ledger().trials) - 1)
    for words, problem in {
        ("extend",): "Say what to raise",
        ("extend", "--trials", "2"): "max_trials is 3, and can only be raised",
        ("extend", "--trials", "+5"): "must be the new total",
        ("extend", "--budget", "9"): "no budget to raise. Use --trials or --timeout",
        ("extend", "--timeout", "999999"): "the backend's own timeout would cancel the job",
        ("stop", "--trial", "1"): "it has ended already. Running now: 0, 2",
        ("stop", "--trial", ""): "no such trial",
    }.items():
        assert problem in tfx_flock(*words, str(step.root)).stderr

    assert as_json("stop", step.root, "--trial", "00") == {"stopped_trial": "0"}
    until(lambda: not is_alive(next(each["pid"] for each in step.noted("started") if each["x"] == 0)))
    assert as_json("extend", step.root, "--trials", 11, "--timeout", 4000) == {"max_trials": 11, "timeout": 4000}
    os.kill(next(each["pid"] for each in step.noted("built") if each["is_chief"]), signal.SIGKILL)
    (step.notes / "go").touch()

    assert [row["x"] for row in search.result()] == list(range(1, 11))
    assert [each["x"] for each in step.noted("started")].count(0) == 1
    assert list(load_search(step.output("tuner_results")).status) == ["stopped", *["completed"] * 10]
    assert "No search is running" in tfx_flock("extend", str(step.root), "--trials", "20").stderr


def test_a_search_in_process_is_steered_too(step):
    step.backend = Local(in_process=True)
    search = step.in_background(step.tune, parallel=1, faults={"0": "wait"}, trials=2)
    until(lambda: step.noted("started"))
    assert as_json("extend", step.root, "--trials", 4) == {"max_trials": 4}
    assert as_json("stop", step.root, "--trial", 0) == {"stopped_trial": "0"}
    (step.notes / "go").touch()
    assert [row["x"] for row in search.result()] == [1, 2, 3]


def test_a_step_with_no_logs_yet_says_so(tmp_path):
    run = State(Location.of(tmp_path)).new_run("ab")
    run.submitted.write(Submitted("tuner", "Tuner", backends.address_of(VERTEX), "elsewhere", 1))
    done = tfx_flock("logs", str(tmp_path))
    assert (done.returncode, done.stderr) == (0, "The step has no output yet.\n")


def test_a_queued_job_whose_executor_is_gone_is_cancelled(tmp_path, emulator, monkeypatch, capsys):
    from tfx_flock import cli

    emulator.delay_start(0, 600)
    run = State(Location.of(tmp_path)).new_run("ab")
    run.submitted.write(Submitted("tuner", "Tuner", backends.address_of(VERTEX), "elsewhere", 1))
    backends.connect(VERTEX).submit(jobs.job_for(run, launch.shape("Tuner", 1), VERTEX))
    monkeypatch.setattr("tfx_flock.cli.steps._EXECUTOR_SECONDS", 0)
    assert cli.main(["cancel", str(tmp_path)]) == 0
    assert until(lambda: emulator.jobs[0].state.name == "JOB_STATE_CANCELLED")


def test_a_failed_search(step):
    with pytest.raises(JobError):
        step.tune(fault="raise", trials=2)
    (status,) = as_json("status", step.root)
    assert (status["state"], "ZeroDivisionError" in status["error"]) == ("failed", True)
    as_json("report", step.root, "-o", step.root / "failed.html")
    assert "No trial completed (2 failed)" in (step.root / "failed.html").read_text()


def test_a_report_that_cannot_be_drawn_does_not_fail_the_step(step, monkeypatch, capfd):
    monkeypatch.setattr("tfx_flock.report.page.render", lambda *_: 1 / 0)
    assert len(step.tune(trials=1)) == 1
    assert "its report could not be written" in capfd.readouterr().err


def test_a_path_with_no_step_says_so(tmp_path):
    done = tfx_flock("status", str(tmp_path))
    assert (done.returncode, "holds no tfx-flock step" in done.stderr) == (1, True)
