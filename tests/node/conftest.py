import base64
import os

import pytest

from tests.kubeflow import penguin
from tests.node import cluster
from tests.support import buckets
from tests.support.steps import Steps
from tfx_flock import Kubernetes


@pytest.fixture(scope="session")
def plane():
    assert "NODE_FOLDER" in os.environ, "Run these tests with `make test-node`."
    return cluster.client()


@pytest.fixture(scope="session")
def store(plane):
    """SeaweedFS, under the name that the store has up to Kubeflow Pipelines 2.15. A compiled file has the later one."""
    plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": "kubeflow"}})
    service = {"metadata": {"name": "minio-service"}, "spec": {"clusterIP": cluster.STORE, "ports": [{"port": 9000}]}}
    plane.call("POST", "/api/v1/namespaces/kubeflow/services", service)
    with buckets.seaweedfs(cluster.STORE, 9000) as front:
        yield front


@pytest.fixture
def namespace(plane):
    name = plane.new_namespace()
    keys = {key: base64.b64encode(value.encode()).decode() for key, value in penguin.KEYS.items()}
    plane.call("POST", f"/api/v1/namespaces/{name}/secrets", {"metadata": {"name": penguin.SECRET}, "data": keys})
    yield name
    plane.call("DELETE", f"/api/v1/namespaces/{name}")


@pytest.fixture
def settings(plane, namespace, tmp_path):
    paths = {f"host-{number}": path for number, path in enumerate([*cluster.HOST_PATHS, str(tmp_path)])}
    return Kubernetes(
        image=cluster.IMAGE,
        kubeconfig=plane.kubeconfig("flock", namespace),
        volumes=[{"name": name, "hostPath": {"path": path}} for name, path in paths.items()],
        volume_mounts=[
            {"name": name, "mountPath": path, "readOnly": path != str(tmp_path)} for name, path in paths.items()
        ],
        pod_template={"spec": {"securityContext": {"runAsNonRoot": True}}},
    )


@pytest.fixture
def step(settings, tmp_path):
    steps = Steps(tmp_path)
    steps.backend = settings
    return steps
