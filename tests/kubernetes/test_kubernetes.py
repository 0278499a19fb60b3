"""The backend under exactly the shipped Role, on a real API server and Job controller."""

import base64
import collections
import contextlib
import re
import socket
import threading
import time
from dataclasses import replace

import pytest

from tests.e2e.test_trainer import reference
from tests.support.contract import BackendContract
from tests.support.waiting import ending_of, is_alive, until
from tfx_flock import ConfigError, JobError, Replicas, Resources
from tfx_flock.backends import table as backends
from tfx_flock.backends.job import Job, JobState
from tfx_flock.report import status
from tfx_flock.storage.run import State

BOTH_KINDS = pytest.mark.parametrize("kind", ["Job", "TFJob"])
SLEEPER = Job("ab12", "title", "timeit", "import time; time.sleep(60)", workers=2)


@pytest.fixture
def objects(plane, namespace):
    def listed(*kinds):
        groups = {"jobs": "/apis/batch/v1", "tfjobs": "/apis/kubeflow.org/v1"}
        kinds = kinds or ("jobs", "tfjobs", "services", "pods")
        return [
            item
            for kind in kinds
            for item in plane.items(f"{groups.get(kind, '/api/v1')}/namespaces/{namespace}/{kind}")
        ]

    return listed


@BOTH_KINDS
class TestContract(BackendContract):
    pass


class TestContractWithResourcesPerRole(BackendContract):
    @pytest.fixture
    def settings(self, settings):
        return replace(settings, cpu=1, chief=Resources(cpu=2), evaluator=Resources(cpu=2))


@pytest.mark.parametrize(("kind", "how"), [("Job", "delete"), ("Job", "evict"), ("TFJob", "delete")])
def test_a_search_goes_on_when_a_pod_is_removed(step, settings, plane, namespace, objects, how):
    step.backend = settings
    search = step.in_background(step.tune, faults={"2": "wait", "3": "wait"})
    until(lambda: len(step.noted("started")) == 4)
    name = max(pod["metadata"]["name"] for pod in objects("pods"))
    path = f"/api/v1/namespaces/{namespace}/pods/{name}"
    if how == "delete":
        plane.call("DELETE", path)
    else:
        plane.call(
            "POST", f"{path}/eviction", {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        )
    until(lambda: len(step.noted("started")) == 5)
    (step.notes / "go").touch()

    assert [row["x"] for row in search.result()] == list(range(6))
    assert sorted(collections.Counter(trial["x"] for trial in step.noted("started")).values()) == [1, 1, 1, 1, 1, 2]
    until(lambda: not objects())


@BOTH_KINDS
def test_two_workers_train_beside_an_evaluator(step, settings, objects):
    step.backend = settings
    step.train("linear", Replicas(workers=2, evaluator=True), keras="keras")
    assert [noted["weights"] for noted in (*step.noted("weights"), step.noted("evaluated")[-1])] == [
        reference("keras")
    ] * 3
    until(lambda: not objects())


def test_workers_reach_the_chiefs_own_ports_and_resume_together(step, settings):
    step.backend = settings
    step.train("own_files", Replicas(workers=2, checkpoint_interval=0), faults={"3": "kill"})
    assert step.result() == {"step": 1}
    assert [each["step"] for each in step.noted("step")].count(2) == 2


@BOTH_KINDS
def test_the_error_has_the_replicas_traceback(step, settings, objects):
    step.backend = settings
    with pytest.raises(JobError, match=r"failed in worker-0:[\s\S]*ZeroDivisionError: run_fn went wrong"):
        step.train("linear", Replicas(workers=2), keras="keras", at=["worker-0", 0], fault="raise")
    until(lambda: not objects() and not any(is_alive(began["pid"]) for began in step.noted("began")))


def test_an_image_without_the_package_says_so(settings):
    backend = backends.connect(settings)
    assert "No module named absent" in ending_of(backend, backend.submit(replace(SLEEPER, module="absent"))).reason


@BOTH_KINDS
def test_every_setting_passes_strict_validation_and_reaches_the_pods(settings, plane, namespace, objects):
    core = f"/api/v1/namespaces/{namespace}"
    plane.call("POST", f"{core}/serviceaccounts", {"metadata": {"name": "runner"}})
    plane.call(
        "POST", f"{core}/secrets", {"metadata": {"name": "keys"}, "data": {"api": base64.b64encode(b"x").decode()}}
    )
    backend = backends.connect(
        replace(
            settings,
            cpu=2,
            memory="1Gi",
            gpus=1,
            evaluator=Resources(cpu="500m"),
            image_pull_secrets=["registry"],
            service_account="runner",
            node_selector={"pool": "gpu"},
            tolerations=[{"key": "spot", "operator": "Exists"}],
            volumes=[{"name": "shm", "emptyDir": {"medium": "Memory"}}],
            volume_mounts=[{"name": "shm", "mountPath": "/dev/shm"}],
            env={"A": "1"},
            secret_env={"KEY": "keys/api"},
            labels={"team": "a", "kueue.x-k8s.io/queue-name": "q"},
            pod_template={
                "spec": {
                    "containers": [{"name": "tensorflow", "workingDir": "/w", "env": [{"name": "B", "value": "2"}]}]
                }
            },
        )
    )
    backend.submit(replace(SLEEPER, evaluator=True))
    until(lambda: len(objects("pods")) == 3)

    assert all(job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "q" for job in objects("jobs", "tfjobs"))
    limits = [pod["spec"]["containers"][0]["resources"]["limits"] for pod in objects("pods")]
    assert sorted(limits, key=len) == [{"cpu": "500m"}, *[{"cpu": "2", "memory": "1Gi", "nvidia.com/gpu": "1"}] * 2]
    for pod in objects("pods"):
        spec, (container,), labels = pod["spec"], pod["spec"]["containers"], pod["metadata"]["labels"]
        assert (labels["team"], labels["sidecar.istio.io/inject"]) == ("a", "false")
        assert (spec["serviceAccountName"], spec["imagePullSecrets"]) == ("runner", [{"name": "registry"}])
        assert (spec["nodeSelector"], spec["tolerations"][0]["key"]) == ({"pool": "gpu"}, "spot")
        assert spec["volumes"][0]["persistentVolumeClaim"] == {"claimName": "work"}
        assert "/dev/shm" in [mount["mountPath"] for mount in container["volumeMounts"]]
        assert ({"A", "B", "KEY"} <= {entry["name"] for entry in container["env"]}, container["workingDir"]) == (
            True,
            "/w",
        )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"gpus": 1}, "Unschedulable: 0/1 nodes are available"),
        ({"image": "missing"}, "ImagePullBackOff"),
        ({"service_account": "absent"}, 'serviceaccount "absent" not found'),
        ({"cpu": 8}, "exceeded quota"),
        ({"pod_template": {"spec": {"nodeSelecter": {}}}}, 'unknown field "spec.template.spec.nodeSelecter"'),
        ({"kubeconfig": "nobody"}, "role.yaml"),
    ],
)
def test_a_job_that_cannot_start_says_why(step, settings, plane, namespace, objects, change, words):
    if "cpu" in change:
        quotas = f"/api/v1/namespaces/{namespace}/resourcequotas"
        plane.call("POST", quotas, {"metadata": {"name": "small"}, "spec": {"hard": {"cpu": "1"}}})
        until(lambda: plane.items(quotas)[0]["status"].get("used"))
    if "kubeconfig" in change:
        change = {"kubeconfig": plane.kubeconfig("nobody", namespace)}
    step.backend = replace(settings, start_timeout=3, **change)
    with pytest.raises(JobError) as failure:
        step.tune()
    assert words in str(failure.value)
    until(lambda: not objects())


@BOTH_KINDS
def test_pods_pass_the_strictest_pod_security(settings, plane, namespace, objects):
    plane.restrict(namespace)
    backends.connect(replace(settings, gpus=1)).submit(replace(SLEEPER, evaluator=True, argument="gs://bucket/run"))
    until(lambda: len(objects("pods")) == 3)


def test_pods_that_pod_security_refuses_are_named(settings, plane, namespace):
    plane.restrict(namespace)
    backend = backends.connect(replace(settings, restricted=False, start_timeout=3))
    assert "violates PodSecurity" in ending_of(backend, backend.submit(SLEEPER)).reason


def test_an_image_that_runs_as_root_is_let_unless_the_settings_forbid_it(settings):
    job, root = replace(SLEEPER, argument="gs://bucket/run"), replace(settings, image="as-root")
    backend = backends.connect(root)
    assert ending_of(backend, backend.submit(job)).amendments == {"restricted": False}
    backend = backends.connect(replace(root, restricted=True))
    assert "USER 1000" in ending_of(backend, backend.submit(replace(job, key="cd34"))).reason


def test_a_step_moves_on_from_a_full_pool_and_from_a_quota(step, settings, plane, namespace, objects):
    quotas = f"/api/v1/namespaces/{namespace}/resourcequotas"
    plane.call("POST", quotas, {"metadata": {"name": "small"}, "spec": {"hard": {"cpu": "2"}}})
    until(lambda: plane.items(quotas)[0]["status"].get("used"))
    others = [{"node_selector": {}, "cpu": 8}, {"node_selector": {}}]
    step.backend = replace(settings, cpu=1, node_selector={"pool": "spot"}, fallbacks=others, fallback_after=3)
    search = step.in_background(step.tune, parallel=1, trials=2)
    while not search.done():
        assert len(objects("jobs")) <= 1
        time.sleep(0.1)

    first, second = status.describe(State(step.state)).lost_jobs
    assert (len(search.result()), "Unschedulable" in first, "exceeded quota" in second) == (2, True, True)
    until(lambda: not objects())


@pytest.mark.parametrize(("image", "words"), [("no-python", "needs `python`"), ("too-large", r"out of memory \(64Mi")])
def test_a_chief_that_cannot_start_fails_the_job_long_before_the_start_deadline(settings, image, words):
    backend = backends.connect(replace(settings, image=image, memory="64Mi"))
    assert re.search(words, ending_of(backend, backend.submit(SLEEPER)).reason)


def test_a_fault_that_may_be_one_nodes_gets_a_second_pod(settings, objects):
    backend = backends.connect(replace(settings, image="on-a-bad-node"))
    assert "deadline exceeded" in ending_of(backend, backend.submit(replace(SLEEPER, workers=1))).reason
    assert len(objects("pods")) == 2


def test_a_job_does_without_events(settings, plane, namespace):
    plane.forbid_events(namespace)
    backend = backends.connect(replace(settings, service_account="absent", start_timeout=3))
    reason = ending_of(backend, backend.submit(SLEEPER)).reason
    assert re.search("did not start within .* may not list them", reason)


def test_roles_with_the_same_resources_share_a_job(settings):
    def sizes(**resources):
        items = backends.connect(replace(settings, cpu=2, **resources)).render(everyone)["items"]
        return [item["spec"]["completions"] for item in items if item["kind"] == "Job"]

    everyone = replace(SLEEPER, workers=3, parameter_servers=2, evaluator=True)
    assert sizes() == sizes(evaluator=Resources(cpu="2")) == [6]
    assert sizes(chief=Resources(cpu=1), evaluator=Resources(cpu=1)) == [2, 4]


def test_a_queued_job_waits_past_the_start_deadline(settings, plane, namespace):
    backend = backends.connect(replace(settings, gpus=1, start_timeout=0.01))
    name = backend.submit(SLEEPER)
    plane.call(
        "PATCH", f"/apis/batch/v1/namespaces/{namespace}/jobs/{name.partition('.')[0]}", {"spec": {"suspend": True}}
    )
    until(lambda: str(backend.status(name)).startswith("pending: suspended"))
    time.sleep(1)
    assert backend.status(name).state is JobState.PENDING


@BOTH_KINDS
def test_deleting_the_steps_pod_removes_the_job(settings, plane, namespace, objects, monkeypatch):
    pods = f"/api/v1/namespaces/{namespace}/pods"
    plane.call(
        "POST", pods, {"metadata": {"name": "step"}, "spec": {"containers": [{"name": "main", "image": "image"}]}}
    )
    monkeypatch.setenv("TFX_FLOCK_POD_NAME", "step")
    backends.connect(settings).submit(replace(SLEEPER, parameter_servers=1))
    until(lambda: len(objects("pods")) == 4)
    assert len(objects("jobs", "tfjobs")) == 1
    plane.call("DELETE", f"{pods}/step")
    until(lambda: not objects())


def test_a_second_executor_reattaches(step, settings, objects):
    step.backend = settings
    first = step.in_background(step.tune, fault="wait")
    until(lambda: len(step.noted("started")) == 2)
    (job,) = objects("jobs")
    second = step.in_background(step.tune, fault="wait")
    until(lambda: step.run().reattached.read())
    assert [each["metadata"]["uid"] for each in objects("jobs")] == [job["metadata"]["uid"]]
    (step.notes / "go").touch()
    assert first.result() == second.result()
    assert len(step.noted("started")) == 6


def test_dropped_connections_are_retried(settings, plane, namespace, objects):
    def pipe(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)

    def serve():
        for _ in range(2):
            proxy.accept()[0].close()
        with proxy.accept()[0] as near, socket.create_connection(("127.0.0.1", plane.port)) as far:
            threading.Thread(target=pipe, args=(near, far), daemon=True).start()
            pipe(far, near)

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        threading.Thread(target=serve, daemon=True).start()
        backend = backends.connect(
            replace(settings, kubeconfig=plane.kubeconfig("flock", namespace, proxy.getsockname()[1]))
        )
        assert backend.status(backend.submit(SLEEPER)).state in (JobState.PENDING, JobState.RUNNING)
    assert len(objects("jobs")) == 1


def test_in_a_pod_it_uses_the_pods_own_account(settings, plane, namespace, objects, tmp_path, monkeypatch):
    for name, text in (("token", plane.tokens["flock"]), ("namespace", namespace)):
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("kubernetes.config.incluster_config.SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr("kubernetes.config.incluster_config.SERVICE_CERT_FILENAME", str(plane.certificate))
    monkeypatch.setattr("tfx_flock.backends.kubernetes.api._OWN_NAMESPACE", tmp_path / "namespace")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.port))
    backends.connect(replace(settings, kubeconfig=None)).submit(SLEEPER)
    assert len(objects("jobs")) == 1


def test_a_path_outside_the_volumes_is_refused(step, settings, objects):
    step.backend = replace(settings, claims={})
    with pytest.raises(ConfigError, match="outside the pods' volumes"):
        step.tune()
    assert objects() == []
