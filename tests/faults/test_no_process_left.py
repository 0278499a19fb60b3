"""An executor in a process of its own, ended in each way that users end one."""

import os
import signal

import psutil
import pytest

from tests.support import warm
from tests.support.steps import MODULES, Steps
from tests.support.waiting import is_alive, until


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_ending_the_executor_ends_everything(tmp_path, number):
    daemons = tmp_path / "notes/daemon.jsonl"
    executor = warm.start_executor(tmp_path, fault="daemon")
    try:
        until(lambda: daemons.exists() and daemons.read_text().count("\n") == 2, 200)
        family = [process.pid for process in psutil.Process(executor.pid).children(recursive=True)]
        os.kill(executor.pid, number)
        assert until(lambda: executor.exitcode, 30)
    finally:
        executor.kill()
    assert len(family) == 8, "host, supervisor, chief, heartbeat, two workers, and a daemon of each"
    until(lambda: not any(map(is_alive, family)), 20)


def test_a_cold_start_spawns_where_forking_is_unsafe_and_has_the_step_s_path(tmp_path, monkeypatch):
    monkeypatch.setenv("TFX_FLOCK_START_METHOD", "spawn")
    monkeypatch.syspath_prepend(MODULES)
    step, dotted = Steps(tmp_path), {"module_file": None, "tuner_fn": "keras_search.tuner_fn"}
    assert step.tune(parallel=1, properties=dotted, keras="keras", tuner="RandomSearch", options={"max_trials": 1})
    assert {built["tf_keras"] for built in step.noted("built")} == {"keras.src.models.model"}
    assert not any(is_alive(built["pid"]) for built in step.noted("built"))
