"""Whole steps whose examples, state and outputs lie in a bucket."""

import functools
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import tf_keras
from tfx.types import standard_artifacts

from tests.e2e.test_trainer import reference
from tests.support.family import ancestor
from tests.support.steps import MODULES, Steps, artifact
from tests.support.waiting import is_alive, until
from tfx_flock import ConfigError, FlockError, JobError, Replicas, Search, Vertex, best_trial_dir, cli, training
from tfx_flock.runtime import staging

on_s3 = pytest.mark.parametrize("scheme", ["s3"])
on_gs = pytest.mark.parametrize("scheme", ["gs"])
SCORES = [x + 0.1 for x in range(6)]


@functools.cache
def stock_results():
    """The stock Tuner's scores by rate, and the stock Trainer's weights at the rate 0.1, from a disk."""
    with tempfile.TemporaryDirectory() as folder:
        stock = Steps(folder).stock()
        scores = {row["rate"]: row["score"] for row in stock.tune("from_files")}
        stock.train("from_files")
        return scores, weights_in(stock.output("model"))


def weights_in(folder):
    return np.concatenate([np.ravel(w) for w in tf_keras.models.load_model(folder / "Format-Serving").get_weights()])


def published_weights(step):
    model, copy = step.output("model"), step.root / "published"
    staging.fetch_all({file: copy / file.uri.removeprefix(f"{model}/") for file in model.files()})
    return weights_in(copy)


def go(step):
    (step.notes / "go").touch()


@on_s3
def test_an_unchanged_module_tunes_and_trains_on_s3(step, front, emulator, capfd):
    scores, weights = stock_results()
    (module := step.home / "code/from_files.py").write(
        f"import sys; sys.path.append({str(MODULES)!r})\n".encode() + (MODULES / "from_files.py").read_bytes()
    )
    step.backend = Vertex(project="p", region="us-central1", image="i")
    rows = step.tune(properties={"module_file": module.uri})
    assert {row["rate"]: row["score"] for row in rows} == pytest.approx(scores)

    (step.home / "hp/best_hyperparameters.txt").write_json({"values": {"rate": 0.1}})
    step.inputs["hyperparameters"] = [artifact(standard_artifacts.HyperParameters, step.home / "hp")]
    step.execution, step.backend = 2, None
    front.calm()
    step.train("from_files", Replicas(workers=2), kill_at=2)
    assert published_weights(step) == pytest.approx(weights, abs=1e-6)
    assert "resumes after epoch" in capfd.readouterr().err
    assert [point.step for point in training.read_metrics(step.output("model_run").uri)["train/epoch_loss"]] == [
        0,
        1,
        2,
        3,
    ]
    fetched = [request for request in front.requests if request.name.endswith("hp/best_hyperparameters.txt")]
    # The step reads it for its digest. Two workers on one machine, and a restart, then share one copy.
    assert sum(bool(request.received) for request in fetched) == 2
    assert not any(Path(began["files"][0]).parent.exists() for began in step.noted("began"))


@on_s3
def test_inputs_that_do_not_fit_are_refused_with_their_sizes(step, front, tmp_path):
    (small := tmp_path / "small").mkdir()
    (step.home / "examples/Split-test/data").write(bytes(3 * 2**20))
    script = f"""
import sys
from tests.support.steps import Steps
from tfx_flock import Local
from tfx_flock.storage.location import Location
step = Steps({str(tmp_path / "again")!r}, Location({step.home.uri!r}))
step.backend = Local(env={{"TMPDIR": {str(small)!r}}})
step.train("from_files")"""
    mounting = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=2m none "$0" && exec "$@"']
    ran = subprocess.run([*mounting, small, sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert f"do not fit into {small}: they need 67 MB ({step.home}/examples 3 MB" in ran.stderr
    reads = [request.received for request in front.requests if request.kind == "read" and "Split-test" in request.name]
    assert sum(reads) <= 3 * 2**20, reads  # For its digest, and for no copy.


@pytest.mark.parametrize(("scheme", "only"), [("gs", ""), ("s3", "^write")])
def test_a_search_waits_out_an_outage_that_outlasts_its_timeouts(step, front, only):
    search = Search(trial_timeout=6, lease_timeout=10, stall_timeout=10)
    work = step.in_background(step.tune, search=search, oracle="own", seconds=1)
    until(lambda: len(step.noted("started")) >= 2)
    front.go_out(15, only)
    assert [row["score"] for row in work.result()] == SCORES
    assert len(step.noted("started")) == len(SCORES), "no trial ran twice"


@on_gs
def test_a_store_that_falls_silent_times_no_trial_out(step, front):
    work = step.in_background(step.tune, "plain_search", 1, Search(trial_timeout=6))
    until(lambda: step.noted("started"))
    end = time.monotonic() + 12
    front.fault = lambda kind, name: time.sleep(max(0, end - time.monotonic()))
    assert (len(work.result()), len(step.noted("started"))) == (3, 3)


@on_gs
def test_occasional_errors_do_not_put_off_a_trials_timeout(step, front):
    faults = itertools.cycle([503, None, None, None])
    front.fault = lambda kind, name: next(faults)
    rows = step.tune(search=Search(trial_timeout=4), oracle="own", trials=2, faults={"0": "wait"})
    assert [row["x"] for row in rows] == [1]


@on_s3
@pytest.mark.parametrize("victim", ["process", "machine"])
def test_the_files_that_run_fn_keeps_are_not_behind_its_checkpoint(step, front, victim):
    step.train("keeps_its_best", Replicas(checkpoint_interval=0), victim=victim)
    assert step.result() == {"best": 2.0, "epochs": [0, 1, 2, 3, 4, 5]}
    assert len({began["folder"] for began in step.noted("began")}) == 1, "a path that was noted before still holds"


@on_s3
def test_parameter_servers_that_could_not_save_are_refused(step, emulator):
    step.backend = Vertex(project="p", region="us-central1", image="i")
    with pytest.raises(ConfigError, match="Parameter servers save their own variables"):
        step.train("from_files", Replicas(workers=2, parameter_servers=1))
    assert not emulator.jobs


@on_s3
def test_training_goes_on_through_an_outage_and_restarts_after_it(step, front):
    work = step.in_background(step.train, "from_files", Replicas(workers=2), wait_at=1)
    until(lambda: len(step.noted("epoch")) == 4)
    front.go_out(300)
    go(step)
    until(lambda: len(step.noted("trained")) == 2, 30)
    os.kill(step.noted("trained")[0]["pid"], signal.SIGKILL)
    front.go_out(5)
    work.result()
    assert published_weights(step) == pytest.approx(stock_results()[1], abs=1e-6)
    assert step.outputs["model"][0].get_float_custom_property("metrics/loss") > 0


@on_gs
def test_no_trial_begins_on_the_word_of_a_coordinator_that_cannot_write(step, front):
    work = step.in_background(step.tune, "plain_search", parallel=1)
    until(lambda: step.noted("started"))
    front.go_out(60, only="^write .*/journal/0")
    time.sleep(3)  # A trial takes one second.
    assert len(step.noted("started")) == 1
    os.kill(next(built["pid"] for built in step.noted("built") if built["is_chief"]), signal.SIGKILL)
    front.calm()
    scores = {row["trial_id"]: row["score"] for row in work.result()}
    assert (len(scores), scores) == (3, {each["trial"]: each["x"] for each in step.noted("started")})


@on_gs
@pytest.mark.parametrize("only", ["write", ""], ids=["writes", "everything"])
def test_a_denial_ends_a_running_step_with_the_right_that_is_needed(step, front, only):
    work = step.in_background(step.tune, oracle="own", seconds=1, trials=1000)
    until(lambda: step.noted("ended"))
    front.fault = lambda kind, name: 403 if kind.startswith(only) else None
    with pytest.raises(FlockError, match=rf"(?s)Could not \w+ {step.home}.* need storage\.objects"):
        work.result(60)
    until(lambda: not any(is_alive(built["pid"]) for built in step.noted("built")), 15)


@on_gs
def test_a_waiting_job_is_quiet_and_can_be_seen_and_cancelled(step, front):
    work = step.in_background(step.tune, oracle="own", fault="wait")
    until(lambda: len(step.noted("started")) == 2)
    time.sleep(20)
    front.calm()
    time.sleep(20)
    assert len(front.requests) <= 8, front.requests
    script = "import sys, tfx_flock; print(len(tfx_flock.load_search(sys.argv[1])), 'tensorflow' in sys.modules)"
    trials, has_tensorflow = subprocess.check_output([sys.executable, "-c", script, step.home.uri], text=True).split()
    assert (int(trials) >= 2, has_tensorflow) == (True, "False")
    assert cli.main(["cancel", step.home.uri]) == 0
    with pytest.raises(JobError, match="cancelled with `tfx-flock cancel`"):
        work.result(30)


@on_s3
def test_a_last_save_that_does_not_fit_in_the_notice_gives_way_to_the_periodic_one(step, front):
    replicas = Replicas(checkpoint_every=2, checkpoint_interval=3600)
    work = step.in_background(step.train, "linear", replicas, keras="keras", step_seconds=0.3)
    until(lambda: len(step.noted("step")) >= 11)
    first = step.noted("began")[0]["pid"]
    front.fault = lambda kind, name: 503 if kind == "write" and "recovery" in name and is_alive(first) else None
    ancestor(first).terminate()
    until(lambda: not is_alive(first), 15)
    work.result()

    assert step.noted("weights")[-1]["weights"] == reference("keras")
    assert [each["epoch"] for each in step.noted("epoch")] == [0, 1, 2, 0, 2, 3]  # A restart repeats the first step.


@on_s3
def test_a_loops_files_and_a_trials_own_files_come_back_from_a_bucket(step):
    step.tune("own_files", 1, Search(keep_best=1))
    assert (Path(best_trial_dir(str(step.output("tuner_results")))) / "model/size.txt").read_text() == "2"
    step.execution += 1
    step.train("own_files", Replicas(checkpoint_interval=0), faults={"3": "kill"})
    assert step.result() == {"step": 1}
    assert [each["step"] for each in step.noted("step")] == [0, 1, 2, 3, 3, 4]
