"""Whole steps on the emulator."""

import dataclasses
import json
import os
import signal

import pytest
from google.cloud import aiplatform_v1 as api
from google.protobuf import json_format
from tfx.types import Channel, standard_artifacts

from tests.e2e.test_trainer import reference
from tests.support import warm
from tests.support.waiting import is_alive, until
from tests.unit.test_vertex_request import CONFIGS
from tfx_flock import ConfigError, JobError, Replicas, Tuner, Vertex
from tfx_flock.storage.signals import Left
from tfx_flock.testing import VertexEmulator

VERTEX = Vertex(project="demo", region="us-central1", image="example.invalid/image")


@pytest.fixture
def step(step, emulator):
    step.backend = VERTEX
    return step


def test_one_replica_sends_exactly_what_was_previewed(step, emulator, capfd):
    assert len(step.tune(parallel=None)) == 6

    (job,) = emulator.jobs
    tuner = Tuner(Channel(type=standard_artifacts.Examples), module_file="m.py", backend=VERTEX)
    previewed = json_format.ParseDict(tuner.preview(step.run().place.uri), api.CreateCustomJobRequest.pb()()).custom_job
    sent = api.CustomJob.pb(job)
    assert (sent.job_spec, sent.labels, sent.display_name) == (
        previewed.job_spec,
        previewed.labels,
        previewed.display_name,
    )
    log = capfd.readouterr().err
    assert "https://console.cloud.google.com/vertex-ai/locations/us-central1/training/1?project=demo" in log
    assert "job running" in log
    assert "job succeeded" in log
    assert step.run().invocation.read().token not in log + str(job) + str(emulator.logs(job.name))


@pytest.mark.parametrize(("per_replica", "late_pool"), [(3, 0), (2, 0), (1, 1)])
def test_trials_run_at_once_however_replicas_are_packed_and_started(step, emulator, per_replica, late_pool):
    step.backend = dataclasses.replace(VERTEX, trials_per_replica=per_replica)
    emulator.delay_start(late_pool, 1.5)
    search = step.in_background(step.tune, parallel=3, fault="wait")
    until(lambda: len(step.noted("started")) == 3)
    (step.notes / "go").touch()

    assert len(search.result()) == 6
    assert [noted["best"] for noted in step.noted("farewell")] == [[0.1, 1.1]]
    assert sum(isinstance(fact, Left) for fact in step.run().signals()) == -(-3 // per_replica) - 1


def test_a_replica_that_never_arrives_does_not_hold_up_a_search(step, emulator):
    emulator.delay_start(1, 600)
    assert len(step.tune()) == 6


def test_stock_configs_run_with_no_other_change(step, emulator, capfd):
    step.backend = None
    assert len(step.tune(parallel=3, **CONFIGS["flat spec, one pool"])) == 6
    step.execution = 2
    step.train("linear", keras="keras", **CONFIGS["skipped pools and an evaluator"])
    assert [len(job.job_spec.worker_pool_specs) for job in emulator.jobs] == [2, 4]
    assert len(step.noted("evaluated")) == 4


def test_a_failure_carries_the_services_reason_and_the_traceback(step):
    with pytest.raises(JobError) as failure:
        step.train("linear", Replicas(workers=2), keras="keras", at=["worker-0", 0], fault="raise")
    assert "ZeroDivisionError: run_fn went wrong" in str(failure.value)
    assert "workerpool1-0 exited with a non-zero status of 1" in str(failure.value)


def test_local_paths_are_refused_where_there_is_no_emulator(step, emulator, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("TFX_FLOCK_VERTEX_EMULATOR_HOST")
        patch.setattr(
            "tfx_flock.backends.vertex.backend.VertexBackend._client", None
        )  # Nothing may look for credentials.
        with pytest.raises(ConfigError, match="is a local path"):
            step.tune()
    assert not os.path.exists(step.state.uri)


def test_a_timeout_cancels_the_job(step, emulator):
    step.backend = dataclasses.replace(VERTEX, timeout=1, job_spec={"scheduling": {"timeout": "600s"}})
    with pytest.raises(JobError, match="after 1 s, and was cancelled"):
        step.tune(fault="wait")
    assert until(lambda: emulator.jobs[0].state.name == "JOB_STATE_CANCELLED")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM cancels", "SIGKILL reattaches"])
def test_an_executor_that_is_ended(step, emulator, number):
    executor = warm.start_executor(step.root, VERTEX, fault="wait")
    try:
        until(lambda: len(step.noted("started")) == 2, 200)
        os.kill(executor.pid, number)
        until(lambda: executor.exitcode, 60)
    finally:
        executor.kill()
    if number == signal.SIGTERM:
        until(lambda: emulator.jobs[0].state.name == "JOB_STATE_CANCELLED")
        assert not any(is_alive(trial["pid"]) for trial in step.noted("started"))
        assert json.loads(next(step.root.rglob("closed.json")).read_text())["outcome"] == "cancelled"
    else:
        search = step.in_background(step.tune, fault="wait")
        (step.notes / "go").touch()
        assert len(search.result()) == len(step.noted("started")) == 6
        assert len(emulator.jobs) == 1


def test_a_replica_that_was_given_gpus_and_sees_none_fails_before_any_trial(step):
    step.backend = dataclasses.replace(VERTEX, accelerator_type="NVIDIA_L4", env={"CUDA_VISIBLE_DEVICES": "-1"})
    with VertexEmulator(require_gpus=True), pytest.raises(JobError, match=r"given 1 GPU[\s\S]*sees no GPU"):
        step.tune()
    assert step.noted("built") == []


def test_workers_with_gpus_of_their_own_ask_for_nccl_and_reach_the_same_weights(step, tmp_path, monkeypatch, capfd):
    """On CPUs TensorFlow then uses its ring after all, in the order that NCCL needs."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-$PPID")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    step.train("linear", Replicas(workers=2), keras="keras")
    assert [(each["weights"], each["collectives"]) for each in step.noted("weights")] == [
        (reference("keras"), "NCCL")
    ] * 2
    assert "[Trainer] WARNING" not in capfd.readouterr().err
