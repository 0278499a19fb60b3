"""JAX and Orbax in whole steps, beside stock TFX."""

import types

import jax
import pytest
import torch

from tests.e2e.test_vertex import VERTEX
from tfx_flock import JobError, Replicas
from tfx_flock.cluster import Cluster
from tfx_flock.frameworks.group import Group
from tfx_flock.frameworks.jax import folders
from tfx_flock.frameworks.placement import Placement

TWO = Replicas(workers=2, checkpoint_interval=0)


def test_two_workers_with_sharded_weights_give_one_processs_result_through_a_kill(step, emulator, capfd):
    (stock := step.stock()).train("jax_loops")
    step.backend = VERTEX
    step.train("jax_loops", TWO, joins=True, faults={"1:3": "kill", "0:5": "notice"})

    assert step.result()["loss"] == pytest.approx(stock.result()["loss"], rel=1e-4)
    assert step.result()["totals"] == pytest.approx(stock.result()["totals"], rel=1e-4)
    assert [each["step"] for each in step.noted("step") if each["rank"] == 1] == [0, 1, 2, 3, 3, 4, 5, 6, 7]
    said = capfd.readouterr().err
    assert "worker-0 was killed by SIGKILL" in said
    assert "SEPARATE" not in said


def test_workers_that_never_join_are_told_how(step, capfd):
    step.train("jax_loops", TWO)
    (warning,) = [line for line in capfd.readouterr().err.splitlines() if "SEPARATE MODEL" in line]
    assert "jax.distributed.initialize()" in warning


def test_orbax_gets_back_its_last_whole_checkpoint_and_saves_on_notice(step):
    (stock := step.stock()).train("orbax_loop")
    step.train("orbax_loop", faults={"saving 8": "kill", "10": "notice"})

    assert step.result() == stock.result()
    assert [each["step"] for each in step.noted("step")] == [*range(1, 9), *range(5, 13)]


def test_state_may_not_lie_in_both_the_folder_and_a_tree(step):
    with pytest.raises(JobError, match="calls both restore_checkpoint and checkpoint_dir"):
        step.train("orbax_loop", mixes=True)


def test_a_shard_that_orbax_could_not_join_is_refused(tmp_path):
    (tmp_path / "params.orbax-checkpoint-tmp-0/ocdbt.process_1").mkdir(parents=True)
    with pytest.raises(JobError, match="lacks that worker's shards"):
        folders.refuse_unshared(types.SimpleNamespace(rank=1), tmp_path)


def test_the_patches_of_jax_and_pytorch_are_undone(patches):
    def entries():
        return jax.distributed.initialize, torch.distributed.init_process_group, torch.distributed.destroy_process_group

    before, said = entries(), []
    Group(Placement(Cluster(), "127.0.0.1", {}, [1, 1]), said.append).watch(patches)
    assert not set(entries()) & set(before)
    patches.close()
    jax.jit(lambda x: x + 1)(1)
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    assert (entries(), said) == (before, [])
