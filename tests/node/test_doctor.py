"""The doctor on real Pods, with each thing broken in turn."""

from dataclasses import replace

import pytest

from tests.node import cluster
from tests.support.diagnoses import failures, outcomes
from tests.support.waiting import until
from tfx_flock import doctor

pytestmark = pytest.mark.timeout(600)
NO_DNS = {"spec": {"dnsPolicy": "None", "dnsConfig": {"nameservers": [cluster.NODE]}}}


@pytest.fixture
def root(tmp_path, plane, namespace):
    (tmp_path / "root").mkdir()
    yield tmp_path / "root"
    assert list((tmp_path / "root").iterdir()) == []
    until(lambda: not plane.items(f"/api/v1/namespaces/{namespace}/pods"))


def test_a_sound_cluster_passes(settings, root):
    found = doctor(settings, root)
    assert [name for name, outcome in outcomes(found).items() if outcome != "passed"] == ["gpus"], str(found)
    assert "starts a replica again" in str(found)


@pytest.mark.parametrize(
    ("change", "check", "words"),
    [
        ({"image": cluster.BARE_IMAGE}, "start", "`python` on its PATH"),
        ({"cpu": 500, "start_timeout": 5}, "start", "Insufficient cpu"),
        ({"env": {"PYTHONHOME": "/tmp"}}, "image", "Build the image"),
        ({"pod_template": NO_DNS}, "ports", "cannot be reached"),
        ({"env": {"TFX_FLOCK_GPUS": "1"}}, "gpus", "sees no GPU"),
        ({"env": {"TF_XLA_FLAGS": "--unknown"}}, "all-reduce", "TF_XLA_FLAGS"),
    ],
)
def test_what_is_broken_is_named(settings, root, change, check, words):
    found = failures(doctor(replace(settings, **change), root, timeout=300))
    assert (list(found), words in found.get(check, "")) == ([check], True), found


def test_an_account_with_no_role(settings, root, plane, namespace):
    found = failures(doctor(replace(settings, kubeconfig=plane.kubeconfig("nobody", namespace)), root))
    assert (list(found), "role.yaml" in found["rights"]) == (["rights"], True)


def test_a_volume_that_is_mounted_to_read_only(settings, root):
    mounts = [{**mount, "readOnly": True} for mount in settings.volume_mounts]
    found = failures(doctor(replace(settings, volume_mounts=mounts), root))
    assert (list(found), "cannot write" in found["replica storage"]) == (["replica storage"], True)


def test_a_sidecar_that_outlives_its_replica(settings, root):
    sidecar = {"spec": {"containers": [{"name": "mesh", "image": cluster.BARE_IMAGE}]}}
    found = failures(doctor(replace(settings, pod_template=sidecar), root, timeout=200))
    assert (list(found), "no other container outlive it" in found["notice"]) == (["notice"], True)
