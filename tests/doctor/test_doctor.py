"""Each of the doctor's checks, with that one thing broken. tests/buckets and tests/node break others."""

import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.e2e.test_vertex import VERTEX
from tests.support import warm as warm_start
from tests.support.diagnoses import failures, outcomes
from tests.support.waiting import until
from tfx_flock import ConfigError, Local, cli, doctor
from tfx_flock.testing import VertexEmulator

pytestmark = pytest.mark.usefixtures("warm")


@pytest.fixture
def root(tmp_path, emulator):
    (tmp_path / "root").mkdir()
    yield tmp_path / "root"
    assert all(job.end_time for job in emulator.jobs)
    assert list((tmp_path / "root").iterdir()) == []


def image_whose_python(script, tmp_path, monkeypatch):
    """The emulator's image is this process's PATH."""
    (tmp_path / "python").write_text(f"#!/bin/sh\n{script.replace('PYTHON', sys.executable)}\n")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(subprocess, "Popen", warm_start.COLD_POPEN)
    return replace(VERTEX, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})


@pytest.mark.parametrize(("backend", "words"), [(VERTEX, "ends the job"), (Local(), "starts a replica again")])
def test_a_sound_backend_passes_with_one_job(root, emulator, backend, words, tmp_path, capfd):
    saved = tmp_path / "backend.json"
    saved.write_text(replace(backend, env={"A": "hunter2"}, hourly_price=3).to_json() + "\r\n", "utf-16")
    assert cli.main(["doctor", f"{root}/", "--backend", str(saved), "--json"]) == 0, capfd.readouterr().out

    printed, said = capfd.readouterr()
    checks = {check["name"]: check for check in json.loads(printed)["checks"]}
    assert [name for name, check in checks.items() if check["outcome"] != "passed"] == ["gpus"]
    assert ("add up to 3, of 3" in checks["all-reduce"]["detail"], words in checks["notice"]["detail"]) == (True, True)
    assert ("hunter2" in printed + said, len(emulator.jobs)) == (False, int(backend is VERTEX))
    assert ("on 2 x n1-standard-4, for up to 1200 s, which costs at most 2.00" in said) == (backend is VERTEX)


@pytest.mark.parametrize(("method", "jobs"), [("list", 0), ("create", 0), ("get", 1), ("cancel", 1)])
def test_a_missing_right(root, emulator, method, jobs):
    emulator.inject_error(method, "PERMISSION_DENIED", times=1000)
    found = doctor(VERTEX, root)
    assert list(failures(found)) == ["rights"]
    assert ("roles/aiplatform.user" in failures(found)["rights"], len(emulator.jobs)) == (True, jobs)
    until(lambda: all(job.end_time for job in emulator.jobs))


def test_a_request_that_is_wrong_is_not_blamed_on_rights(root, emulator):
    emulator.inject_error("create", "INVALID_ARGUMENT")
    assert list(failures(doctor(VERTEX, root))) == ["start"]


def test_a_worker_whose_image_is_older_than_the_chiefs(root, tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", warm_start.COLD_POPEN)  # A forked one would not read PYTHONPATH.
    (tmp_path / "tfx_flock-0.0.1.dist-info").mkdir()
    (tmp_path / "tfx_flock-0.0.1.dist-info/METADATA").write_text("Name: tfx-flock\nVersion: 0.0.1\n")
    pool = {"machine_spec": {"machine_type": "n1-standard-4"}, "replica_count": 1}
    older = {"image_uri": "old", "env": [{"name": "PYTHONPATH", "value": str(tmp_path)}]}
    pools = [{**pool, "container_spec": container} for container in ({"image_uri": "new"}, older)]
    found = doctor(replace(VERTEX, job_spec={"worker_pool_specs": pools}), root)
    assert "On worker-0: tfx-flock is 0.0.1 there" in failures(found)["image"]


@pytest.mark.parametrize("how", ["quota", "stockout", "queue"])
def test_no_machines(root, emulator, how):
    emulator.run_short("us-central1", how)
    assert "more quota" in failures(doctor(VERTEX, root, timeout=1))["start"]


def test_a_root_that_cannot_be_written_starts_nothing(tmp_path, emulator):
    (tmp_path / "file").touch()
    assert (list(failures(doctor(VERTEX, tmp_path / "file/root"))), emulator.jobs) == (["storage"], [])


def test_an_image_without_the_package(root, tmp_path, monkeypatch):
    found = doctor(image_whose_python('exec PYTHON -I -S "$@"', tmp_path, monkeypatch), root)
    assert "Build the image" in failures(found)["image"]


def test_an_image_with_another_version_whose_python_hides_its_exit_status(root, tmp_path, monkeypatch):
    (tmp_path / "tfx_flock-0.0.1.dist-info").mkdir()
    (tmp_path / "tfx_flock-0.0.1.dist-info/METADATA").write_text("Name: tfx-flock\nVersion: 0.0.1\n")
    backend = image_whose_python('PYTHON "$@" || exit 1', tmp_path, monkeypatch)
    found = failures(doctor(replace(backend, env={**backend.env, "PYTHONPATH": str(tmp_path)}), root))
    assert (list(found), "tfx-flock is 0.0.1 there" in found["image"]) == (["image", "notice"], True)
    assert "pass on its exit status" in found["notice"]


def test_a_port_that_is_taken(root, monkeypatch):
    """tests/node blocks a real Pod's traffic."""
    monkeypatch.setattr("tfx_flock.diagnosis.doctor._PORT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        taken = (f"127.0.0.1:{server.getsockname()[1]}" for server in (one, other))
        monkeypatch.setattr("tfx_flock.testing.host_names.HostNames.add", lambda _: next(taken))
        found = doctor(VERTEX, root)
    assert ("off that port" in failures(found)["ports"], outcomes(found)["all-reduce"]) == (True, "skipped")


def test_gpus_that_are_paid_for_and_not_seen(root):
    with VertexEmulator(require_gpus=True):
        found = doctor(replace(VERTEX, accelerator_type="NVIDIA_L4", env={"CUDA_VISIBLE_DEVICES": "-1"}), root)
    assert (list(failures(found)), "sees no GPU" in failures(found)["gpus"]) == (["gpus"], True)


def test_an_all_reduce_that_fails_shows_no_secret(root):
    found = doctor(replace(VERTEX, env={"TF_XLA_FLAGS": "--hunter2"}), root)
    assert list(failures(found)) == ["all-reduce"]
    assert ("TF_XLA_FLAGS" in found.to_json(), "hunter2" in found.to_json()) == (True, False)


def test_its_job_ends_with_it(root, emulator):
    emulator.run_short("us-central1", "queue")
    process = warm_start.CONTEXT.Process(target=examine, args=(dict(os.environ), root))
    process.start()
    try:
        until(lambda: emulator.jobs)
        os.kill(process.pid, signal.SIGTERM)
        until(lambda: process.exitcode)
    finally:
        process.kill()
    assert emulator.jobs[0].state.name == "JOB_STATE_CANCELLED"


def examine(env, root):
    os.environ.update(env)
    doctor(VERTEX, root)


def test_wrong_input_starts_nothing(root, emulator, capsys):
    for arguments, words in [(("vertex", root), "must be Vertex"), ((VERTEX, " "), "root is empty")]:
        with pytest.raises(ConfigError, match=words):
            doctor(*arguments)
    assert cli.main(["doctor", str(root), "--backend", "vertex"]) == 1
    assert ("to_json()" in capsys.readouterr().err, emulator.jobs) == (True, [])
