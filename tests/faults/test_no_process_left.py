"""An executor in a process of its own, with a cold start, ended in each way that users end one."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.steps import Steps
from tests.support.waiting import is_alive, until

EXECUTOR = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
from tests.support.steps import Steps
Steps(sys.argv[1]).tune(fault="daemon")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_ending_the_executor_ends_everything(tmp_path, number):
    daemons = tmp_path / "notes/daemon.jsonl"
    executor = subprocess.Popen([sys.executable, "-c", EXECUTOR, str(tmp_path)])
    try:
        until(lambda: daemons.exists() and daemons.read_text().count("\n") == 2, 200)
        family = [process.pid for process in psutil.Process(executor.pid).children(recursive=True)]
        executor.send_signal(number)
        assert executor.wait(30) != 0
    finally:
        executor.kill()
    assert len(family) == 8, "host, supervisor, chief, pulse, two workers, and a daemon of each"
    until(lambda: not any(map(is_alive, family)), 20)


def test_spawning_works_where_forking_is_unsafe(tmp_path, monkeypatch):
    monkeypatch.setenv("TFX_FLOCK_START_METHOD", "spawn")
    step = Steps(tmp_path)
    assert (
        len(step.tune("keras_search", parallel=1, keras="keras", tuner="RandomSearch", options={"max_trials": 1})) == 1
    )
    assert {built["tf_keras"] for built in step.noted("built")} == {"keras.src.models.model"}
    assert not any(is_alive(built["pid"]) for built in step.noted("built"))
