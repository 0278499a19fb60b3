import functools
import os
import sys

import pytest
import tensorflow as tf
from tfx.types import standard_artifacts

from tests.support.steps import MODULES, artifact
from tests.support.waiting import is_alive
from tfx_flock import JobError, Replicas


@functools.cache
def reference(keras):
    sys.path.append(str(MODULES))
    import linear

    return pytest.approx(linear.reference(keras), abs=1e-5)


def test_two_workers_reach_the_weights_of_one_process(step, capfd):
    step.train("linear", Replicas(workers=2), keras="tf_keras", exports=True)

    assert [worker["weights"] for worker in step.noted("weights")] == [reference("tf_keras")] * 2
    configs = {began["name"]: began["tf_config"] for began in step.noted("began")}
    assert configs["chief"]["cluster"] == configs["worker-0"]["cluster"]
    assert configs["worker-0"]["task"] == {"type": "worker", "index": 0}
    served = step.output("model") / "Format-Serving"
    assert [file.name for file in served.glob("saved-by-*")] == ["saved-by-chief"]
    assert tf.saved_model.contains_saved_model(str(served))
    assert len(list(step.output("model_run").rglob("*tfevents*"))) == 1
    assert step.run().logs.names() == ["chief.log", "worker-0.log"]
    assert "WARNING" not in "".join(
        line for line in capfd.readouterr().err.splitlines() if line.startswith("[Trainer]")
    )


def test_one_worker_gets_the_hyperparameters_and_no_cluster(step):
    (step.root / "hp").mkdir()
    (step.root / "hp/best_hyperparameters.txt").write_text('{"values": {"units": 3}}')
    step.inputs["hyperparameters"] = [artifact(standard_artifacts.HyperParameters, step.root / "hp")]
    step.train("linear", keras="keras")

    (began,) = step.noted("began")
    assert (began["tf_config"], began["hyperparameters"]) == (None, {"values": {"units": 3}})
    (worker,) = step.noted("weights")
    assert (worker["weights"], worker["strategy"]) == (reference("keras"), "OneDeviceStrategy")


@pytest.mark.parametrize(("name", "epoch"), [("chief", 0), ("worker-0", 1)])
def test_an_error_ends_the_job_with_that_replicas_traceback(step, name, epoch):
    with pytest.raises(JobError) as failure:
        step.train("linear", Replicas(workers=2), keras="keras", at=[name, epoch], fault="raise")

    message = str(failure.value)
    assert message.startswith(f"Trainer failed in {name}:")
    assert "ZeroDivisionError: run_fn went wrong" in message
    assert "ollective" not in message
    assert len(step.noted("began")) == 2, "an error in user code is not retried"
    assert not any(is_alive(began["pid"]) for began in step.noted("began"))
    assert os.listdir(step.output("model")) == []


def test_a_run_fn_that_saves_nothing_fails(step):
    with pytest.raises(JobError, match="returned without a model"):
        step.train("linear", keras="keras", save=False)
