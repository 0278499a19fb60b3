"""What our pods ask of a cluster. `make test-kubernetes` has the API server's own word on PodSecurity."""

from dataclasses import replace

import pytest

from tfx_flock import ConfigError, Kubernetes
from tfx_flock.backends.job import Job
from tfx_flock.backends.kubernetes import manifests

JOB = Job("ab12", "title", "module", "s3://bucket/run")


def pod(job=JOB, **settings):
    return manifests.render(Kubernetes(image="i", **settings), job)[0]["spec"]["template"]["spec"]


def test_a_pod_asks_for_the_disk_that_it_stages_on():
    def disk(gigabytes, **settings):
        resources = pod(replace(JOB, staged_bytes=int(gigabytes * 2**30)), **settings)["containers"][0].get(
            "resources", {}
        )
        assert "limits" not in resources
        return resources.get("requests", {}).get("ephemeral-storage")

    assert [disk(0), disk(0.01), disk(7.9), disk(7.9, disk="50Gi")] == [None, "1Gi", "9Gi", "50Gi"]
    assert disk(7.9, env={"TMPDIR": "/volume"}) is None


def test_a_pod_that_the_user_gives_more_rights_keeps_them():
    def context(given, **settings):
        template = {"spec": {"containers": [{"name": "tensorflow", "securityContext": given}]}}
        return pod(pod_template=template, **settings)["containers"][0]["securityContext"]

    for given in ({"runAsUser": 0}, {"privileged": True}, {"capabilities": {"add": ["IPC_LOCK"]}}):
        assert context(given) == given
    assert (context({"runAsUser": 5})["runAsNonRoot"], context({}, restricted=False)) == (True, {})
    with pytest.raises(ConfigError, match="would run as root"):
        context({"runAsUser": 0}, restricted=True)


def test_the_users_own_patience_with_a_lost_node_stands():
    own = {"key": "node.kubernetes.io/unreachable", "operator": "Exists", "tolerationSeconds": 600}
    assert [each["tolerationSeconds"] for each in pod(tolerations=[own])["tolerations"]] == [600, 10]
