"""Our Jobs as real Pods that do not run as root."""

import os
from dataclasses import replace

import pytest

from tests.e2e.test_trainer import reference
from tests.kubeflow.penguin import SECRET
from tests.node import cluster
from tests.support import buckets
from tests.support.steps import Steps
from tests.support.waiting import until
from tfx_flock import JobError, Replicas, Search
from tfx_flock.storage.signals import Arrived, Left

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def pods(plane, namespace):
    return lambda: plane.items(f"/api/v1/namespaces/{namespace}/pods")


def on_the_store(settings):
    keys = {"AWS_ACCESS_KEY_ID": f"{SECRET}/accesskey", "AWS_SECRET_ACCESS_KEY": f"{SECRET}/secretkey"}
    return replace(settings, env={"AWS_ENDPOINT_URL": "http://minio-service.kubeflow:9000"}, secret_env=keys)


def test_a_search_keeps_to_its_quota_and_outlives_a_trial_that_takes_all_memory(step, settings, pods):
    step.backend = replace(settings, cpu=1, memory="1500Mi")
    rows = step.tune(parallel=1, faults={"2": "hog"})

    assert [row["x"] for row in rows] == [0, 1, 3, 4, 5]
    assert "ran out of memory" in step.ledger().trials["2"].result.message
    assert {trial["threads"] for trial in step.noted("started")} == {"1"}
    assert sum(isinstance(fact, Arrived) for fact in step.run().signals()) == 1, "no pod was replaced"
    assert {file.stat().st_uid for file in step.notes.iterdir()} == {1000} == {os.getuid()}
    until(lambda: not pods())


def test_a_group_of_pods_trains_each_trial(step):
    config = {"keras": "tf_keras", "tuner": "RandomSearch", "options": {"max_trials": 2}, "epochs": 2}
    together = step.tune("keras_search", 1, Search(workers_per_trial=2), **config)
    assert {epoch["replicas"] for epoch in step.noted("epoch")} == {2}
    step.execution, step.backend = 2, None
    alone = step.tune("keras_search", 1, **config)
    assert [row["score"] for row in together] == pytest.approx([row["score"] for row in alone], rel=1e-4)


def test_parameter_servers_and_an_evaluator_share_one_job(step, plane, namespace):
    replicas = Replicas(workers=2, parameter_servers=1, evaluator=True)
    training = step.in_background(step.train, "linear", replicas, keras="tf_keras")
    (job,) = until(lambda: plane.items(f"/apis/batch/v1/namespaces/{namespace}/jobs"))
    training.result()

    (history,) = step.noted("history")
    assert (job["spec"]["completions"], len(step.noted("evaluated"))) == (4, 4)
    assert history["loss"][-1] < history["loss"][0] / 5


def test_two_workers_on_a_bucket_lose_no_step_to_an_eviction(settings, store, plane, namespace, pods, tmp_path):
    step = Steps(tmp_path, buckets.fresh("minio"))
    step.backend = on_the_store(settings)
    replicas = Replicas(workers=2, checkpoint_every=100, checkpoint_interval=3600)  # Only the notice saves.
    training = step.in_background(step.train, "linear", replicas, keras="keras", step_seconds=1)
    until(lambda: sum(each["name"] == "chief" for each in step.noted("step")) >= 6 or training.done(), 300)
    name = max(pod["metadata"]["name"] for pod in pods())
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    plane.call("POST", f"/api/v1/namespaces/{namespace}/pods/{name}/eviction", eviction)
    training.result()

    assert len(step.noted("began")) == 4
    assert [each["weights"] for each in step.noted("weights")] == [reference("keras")] * 2
    assert sum(each["name"] == "chief" for each in step.noted("step")) == 16
    assert (step.output("model") / "Format-Serving/saved_model.pb").size()


def test_workers_find_the_chief_that_replaces_one_that_vanished(step, plane, namespace, pods):
    search = step.in_background(step.tune, search=Search(lease_timeout=8), faults={"2": "wait", "3": "wait"})
    until(lambda: len(step.noted("started")) == 4 or search.done(), 300)
    chief = min(pods(), key=lambda pod: pod["metadata"]["name"])
    cluster.silence(chief["status"]["podIP"])
    plane.call("DELETE", f"/api/v1/namespaces/{namespace}/pods/{chief['metadata']['name']}?gracePeriodSeconds=0")
    (step.notes / "go").touch()

    assert [row["x"] for row in search.result(240)] == list(range(6))
    assert any(isinstance(fact, Left) for fact in step.run().signals()), "the worker heard that the search is over"


def test_pods_on_a_node_that_does_not_answer_are_replaced_within_two_leases(step, plane, pods):
    search = step.in_background(step.tune, faults={"2": "wait", "3": "wait"})
    until(lambda: len(step.noted("started")) == 4 or search.done(), 300)
    lost = pods()
    for pod in lost:
        cluster.silence(pod["status"]["podIP"])
    with cluster.unreachable(plane):
        until(lambda: len(pods()) == 4, 2 * Search.lease_timeout)
        stuck = {pod["metadata"]["uid"] for pod in pods() if "deletionTimestamp" in pod["metadata"]}
        assert stuck == {pod["metadata"]["uid"] for pod in lost}
    until(lambda: len(step.noted("started")) == 6 or search.done(), 300)
    (step.notes / "go").touch()

    assert [row["x"] for row in search.result(240)] == list(range(6))
    assert sorted(trial["x"] for trial in step.noted("started")) == [0, 1, 2, 2, 3, 3, 4, 5]


def test_an_image_that_runs_as_root_still_runs(settings, store, tmp_path, capfd):
    step = Steps(tmp_path, buckets.fresh("minio"))
    step.backend = replace(on_the_store(settings), image=cluster.ROOT_IMAGE, pod_template={})
    assert len(step.tune(parallel=1, trials=2)) == 2
    assert "its image runs as root" in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"memory": "150Mi"}, r"ran out of memory \(150Mi\) while importing"),
        ({"image": cluster.BARE_IMAGE}, "needs `python` on its PATH"),
        ({"env": {"TFX_FLOCK_GPUS": "1"}}, "TensorFlow sees no GPU"),
    ],
)
def test_a_chief_that_cannot_start_is_named_long_before_the_start_deadline(step, settings, change, words):
    step.backend = replace(settings, timeout=120, **change)
    with pytest.raises(JobError, match=words):
        step.tune(parallel=1)
