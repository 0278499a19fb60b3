"""What is decided about GPUs. No test has a real one."""

import os
import types

import keras
import pytest
from tfx.types import Channel, standard_artifacts

from tests.unit.test_vertex_request import PLACE, pools, trainer, tuner
from tfx_flock import ConfigError, JobError, Kubernetes, Local, Machine, ReductionServer, Replicas, Tuner, Vertex
from tfx_flock.frameworks.tensorflow import runtime
from tfx_flock.launch import preflight
from tfx_flock.launch.step import Step
from tfx_flock.runtime import gpus

T4 = {"accelerator_type": "NVIDIA_TESLA_T4", "accelerator_count": 2}
SERVER = {"reduction_server": ReductionServer(image="server")}
GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"


def variables(container):
    return {each["name"]: each.get("value") for each in container.get("env", [])}


def test_only_replicas_with_gpus_are_told_to_find_them():
    request = trainer(Replicas(workers=2, evaluator=True), backend=Vertex(**PLACE, **T4, evaluator=Machine()))
    told = [variables(pool.get("container_spec", {})).get("TFX_FLOCK_GPUS") for pool in pools(request)]
    assert told == ["2", "2", None, None]
    backend = Vertex(**PLACE, **T4, env={"TFX_FLOCK_GPUS": "0"})
    assert variables(pools(trainer(backend=backend))[0]["container_spec"])["TFX_FLOCK_GPUS"] == "0"


def test_a_pod_with_gpus_gets_shared_memory_unless_it_has_some():
    def pod(**settings):
        spec = trainer(backend=Kubernetes(image="image", **settings))["items"][0]["spec"]["template"]["spec"]
        mounts = [mount["mountPath"] for mount in spec["containers"][0].get("volumeMounts", [])]
        return variables(spec["containers"][0]).get("TFX_FLOCK_GPUS"), mounts, len(spec.get("volumes", []))

    by_template = {"spec": {"containers": [{"name": "tensorflow", "resources": {"limits": {"nvidia.com/gpu": 1}}}]}}
    assert pod() == (None, [], 0)
    assert (
        pod(gpus=1) == pod(pod_template=by_template) == pod(gpus=1, claims={"a": "/dev/shm"}) == ("1", ["/dev/shm"], 1)
    )


@pytest.mark.parametrize(
    ("members", "uses_nccl"),
    [([["a"], ["b", "c"]], True), ([["a"], ["a"]], False), ([["a"], []], False), ([[], []], False), ([], False)],
)
def test_nccl_is_for_workers_that_each_own_their_gpus(members, uses_nccl, monkeypatch):
    assert ("TFX_FLOCK_NCCL" in gpus.collective_environment(members)) == uses_nccl
    monkeypatch.setenv("TFX_FLOCK_NCCL", "0")
    assert gpus.collective_environment(members) == {}
    monkeypatch.setenv("TFX_FLOCK_REDUCTION_SERVER", "1")
    with pytest.raises(JobError, match="would stand idle"):
        gpus.collective_environment(members)


@pytest.mark.parametrize(("megabytes", "disabled"), [(64, "1"), (4096, None)])
def test_nccl_does_without_a_small_dev_shm(monkeypatch, megabytes, disabled):
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(total=megabytes * 2**20))
    assert gpus.collective_environment([["a"], ["b"]]).get("NCCL_SHM_DISABLE") == disabled


@pytest.mark.parametrize(
    ("define", "words"),
    [
        (lambda: trainer(Replicas(workers=2), backend=Vertex(**PLACE, **SERVER)), "would stand idle"),
        (lambda: trainer(backend=Vertex(**PLACE, **T4, **SERVER)), "would stand idle"),
        (lambda: tuner(4, backend=Vertex(**PLACE, **T4, **SERVER)), "Reduction Server idle"),
        (lambda: trainer(backend=Vertex(**PLACE, machine_type="ct5lp-hightpu-4t")), "is a TPU"),
        (lambda: tuner(backend=Vertex(**PLACE, accelerator_type="TPU_V3", accelerator_count=8)), "is a TPU"),
    ],
)
def test_machines_that_would_be_idle_are_refused(define, words):
    with pytest.raises(ConfigError, match=words):
        define()


def test_a_pipeline_with_local_workers_leaves_them_the_gpus_memory(monkeypatch):
    def define(backend):
        monkeypatch.setenv(GROWTH, "")
        monkeypatch.delenv(GROWTH)
        Tuner(Channel(type=standard_artifacts.Examples), module_file="m.py", backend=backend)
        return os.environ.get(GROWTH)

    assert [define(each) for each in (None, Local(in_process=True), Vertex(**PLACE))] == ["true", None, None]
    monkeypatch.setattr(runtime, "holds_gpu_memory", lambda: True)
    with pytest.warns(UserWarning, match=f"Set {GROWTH}=true before"):
        assert define(None) is None


FITS = """{}
with tf.distribute.MultiWorkerMirroredStrategy().scope():
    (model := {}.Sequential()).compile()
model.fit()
"""


def test_an_unsupported_keras_is_refused_beforehand_only_where_that_is_known(tmp_path, monkeypatch, capsys):
    def check(imports, name, backend):
        (tmp_path / "m.py").write_text(FITS.format(imports, name))
        preflight.check_keras(Step("trainer", {}, {}, {"module_file": str(tmp_path / "m.py")}, None), backend)

    check("import keras", "keras", Local())
    monkeypatch.setattr(keras, "__version__", "3.4.1")
    check("import tf_keras as keras", "keras", Local())
    assert capsys.readouterr().err == ""
    check("import keras", "keras", Kubernetes(image="other"))
    assert "WARNING: if the job's image has this process's Keras" in capsys.readouterr().err
    monkeypatch.setenv("TFX_FLOCK_IMAGE", "own")
    for arguments in (("", "tf.keras", Local()), ("import keras", "keras", Kubernetes(image="own"))):
        with pytest.raises(ConfigError, match=r"this is 3\.4\.1"):
            check(*arguments)
