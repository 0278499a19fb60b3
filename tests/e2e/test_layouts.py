"""Each training layout, here and on the Vertex emulator."""

import dataclasses
import json

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from tests.e2e.test_trainer import reference
from tests.e2e.test_vertex import VERTEX
from tests.support.waiting import is_alive, until
from tfx_flock import JobError, Replicas, training


@pytest.fixture(params=["local", "vertex"])
def anywhere(request, step):
    if request.param == "vertex":
        request.getfixturevalue("emulator")
        step.backend = VERTEX
    return step


def chief_epochs(step):
    return [noted["epoch"] for noted in step.noted("epoch") if noted["name"] == "chief"]


def test_parameter_servers_serve_the_chiefs_run_fn(anywhere):
    step = anywhere
    step.train("linear", Replicas(workers=2, parameter_servers=1), keras="tf_keras", exports=True)

    (began,), (trained,), (history,) = step.noted("began"), step.noted("weights"), step.noted("history")
    assert (began["name"], list(began["tf_config"]["cluster"])) == ("chief", ["chief", "worker", "ps"])
    assert trained["strategy"].startswith("ParameterServerStrategy")
    assert history["loss"][-1] < history["loss"][0] / 5
    assert (step.output("model") / "Format-Serving/saved_model.pb").exists()


def test_the_evaluator_scores_every_checkpoint_up_to_the_last(step, emulator):
    """test_docs.py has an evaluator on this machine."""
    step.backend = VERTEX
    step.train("linear", Replicas(workers=2, evaluator=True), keras="keras")

    assert len(step.noted("evaluated")) == 4
    assert step.noted("evaluated")[-1]["weights"] == reference("keras")
    assert all(list(began["tf_config"]["cluster"]) == ["chief", "worker"] for began in step.noted("began"))
    errors = training.read_metrics(step.output("model_run"))["evaluator/error"]
    assert [point.step for point in errors] == [1, 2, 3, 4]
    final = json.loads((step.output("model_run") / "metrics.json").read_text())["metrics"]
    assert final == pytest.approx({"loss": step.noted("history")[0]["loss"][-1], "evaluator/error": errors[-1].value})
    assert step.outputs["model"][0].get_float_custom_property("metrics/loss") == final["loss"]
    assert not any(is_alive(noted["pid"]) for noted in step.noted("began") + step.noted("evaluated"))


def test_the_last_worker_of_a_given_cluster_can_evaluate(step, emulator):
    step.backend = dataclasses.replace(
        VERTEX, job_spec={"worker_pool_specs": [{"replica_count": 1}, {"replica_count": 2}]}
    )
    step.train("linear", Replicas(evaluator=True), keras="tf_keras", loop=True)
    assert sorted(began["name"] for began in step.noted("began")) == ["chief", "worker-0"]
    assert step.noted("evaluated")[-1]["weights"] == reference("tf_keras")
    assert [pool.replica_count for pool in emulator.jobs[0].job_spec.worker_pool_specs] == [1, 2]


@pytest.mark.parametrize(
    ("keras", "victim", "options"),
    [("keras", "chief", {"backup": True}), ("tf_keras", "worker-0", {"loop": True})],
)
def test_the_group_restarts_from_its_last_checkpoint(step, keras, victim, options, capfd):
    step.train("linear", Replicas(workers=2), keras=keras, at=[victim, 2], fault="kill once", **options)

    assert len(step.noted("began")) == 4
    assert chief_epochs(step).count(1) == 1
    assert [worker["weights"] for worker in step.noted("weights")] == [reference(keras)] * 2
    assert all(len(history["loss"]) == 4 for history in step.noted("history"))
    assert not list(step.output("model").rglob("half-written"))
    assert f"{victim} was killed by SIGKILL" in capfd.readouterr().err


@pytest.mark.parametrize("target", [None, (1, 0)], ids=["whole job", "one replica"])
def test_training_survives_preemption(step, emulator, target):
    step.backend = VERTEX
    job = step.in_background(
        step.train, "linear", Replicas(workers=2), keras="keras", at=["chief", 2], fault="wait once"
    )
    until(lambda: step.noted("waiting"))
    emulator.preempt(emulator.jobs[0].name, target)
    job.result()
    assert chief_epochs(step) == [0, 1, 2, 0, 2, 3]  # A restarted fit takes its first step again.
    assert [worker["weights"] for worker in step.noted("weights")] == [reference("keras")] * 2


def test_restarts_have_a_limit_and_leave_no_half_written_model(step):
    with pytest.raises(JobError, match=r"chief was killed by SIGKILL.*max_restarts=1\) is used up"):
        step.train("linear", Replicas(workers=2, max_restarts=1), keras="keras", at=["chief", 0], fault="kill")
    assert len(step.noted("began")) == 4
    assert not list(step.output("model").iterdir())


def test_a_peer_that_never_arrives_is_named(step, emulator):
    step.backend = VERTEX
    emulator.delay_start(1, 600)
    with pytest.raises(JobError, match="worker-0, worker-1 did not arrive within 1 s"):
        step.train("linear", Replicas(workers=3, startup_timeout=1), keras="keras")


def test_separate_models_get_a_loud_warning(step, capfd):
    step.train("linear", Replicas(workers=2), keras="keras", no_strategy=True)
    (warning,) = [line for line in capfd.readouterr().err.splitlines() if "SEPARATE MODEL" in line]
    assert "is under no multi-worker strategy" in warning


@pytest.mark.parametrize(("keras", "workers"), [("keras", 2), ("tf_keras", 1), ("tf_keras", 2)])
def test_tensorboard_gets_one_clean_set_of_logs(step, emulator, keras, workers):
    board = "projects/1/locations/us-central1/tensorboards/1"
    step.backend = dataclasses.replace(VERTEX, tensorboard=board, service_account="runner") if workers == 2 else None
    step.train("embeddings", Replicas(workers=workers), keras=keras)

    trained, logs = step.noted("trained")[0], step.output("model_run")
    assert trained["replicas"] >= 2
    assert "Mirrored" in trained["strategy"] or "Collective" in trained["strategy"]
    events = sorted(logs.rglob("*tfevents*"))
    assert [file.parent.name for file in events] == ["train", "validation"]
    assert not list(logs.rglob("*workertemp*"))
    assert EventAccumulator(str(events[0])).Reload().PluginTagToContent("histograms")
    assert list(logs.rglob("projector_config.pbtxt"))
    assert list(logs.rglob("keras_embedding*"))
    losses = training.read_metrics(logs, ["val_loss"])["val_loss"]
    assert [point.value for point in losses] == pytest.approx(trained["history"]["val_loss"])
    if workers == 2:
        assert training.read_metrics((step.run().place / "vertex/logs").uri) == training.read_metrics(logs)


def test_fit_on_parameter_servers_is_refused_clearly(step):
    with pytest.raises(JobError, match="does not run under ParameterServerStrategy"):
        step.train("linear", Replicas(workers=2, parameter_servers=1), keras="keras")
