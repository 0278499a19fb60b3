"""PyTorch in whole steps, beside stock TFX and torchrun."""

import json

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.e2e.test_vertex import VERTEX
from tests.support import torchrun
from tfx_flock import JobError, Local, Replicas, Search, best_trial_dir

TWO = Replicas(workers=2, checkpoint_interval=0)
OF_ONE_LAUNCH = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE")


@pytest.fixture(scope="module")
def under_torchrun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    result = torchrun.run("tests.modules.torch_loops", folder, 2, saves_shards=True)
    return result, [json.loads(line) for line in (folder / "notes/worker.jsonl").read_text().splitlines()]


def epochs(step):
    return [each["epoch"] for each in step.noted("epoch") if each["rank"] == 0]


def test_one_worker_that_is_killed_gives_the_stock_result(step):
    (stock := step.stock()).train("torch_loops")
    step.train("torch_loops", Replicas(checkpoint_interval=0), faults={"0:3": "kill"})

    assert step.result() == stock.result()
    assert epochs(step) == [0, 1, 2, 3, 3, 4, 5]
    assert step.outputs["model"][0].get_float_custom_property("metrics/loss") == stock.result()["losses"][-1]


@pytest.mark.parametrize("on_vertex", [False, True])
def test_two_workers_give_torchruns_result_through_a_kill_and_a_notice(
    step, emulator, under_torchrun, on_vertex, capfd
):
    step.backend = VERTEX if on_vertex else None
    step.train("torch_loops", TWO, faults={"1:2": "kill", "1:4": "notice"})

    assert step.result() == under_torchrun[0]
    assert epochs(step) == [0, 1, 2, 2, 3, 4, 5]
    said = capfd.readouterr().err
    assert "worker-0 was killed by SIGKILL" in said
    assert "SEPARATE" not in said


def test_the_processes_of_one_worker_get_torchruns_variables_and_keep_all_their_shards(step, under_torchrun):
    step.backend = Local(env={"CUDA_VISIBLE_DEVICES": "0,1"})  # They are only counted.
    step.train("torch_loops", Replicas(processes_per_worker="gpu", max_restarts=0), saves_shards=True)

    def variables(workers):
        kinds = ("RANK", "WORLD", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCH")
        ordered = sorted((each["environment"] for each in workers), key=lambda each: each["RANK"])
        return [
            {name: name in OF_ONE_LAUNCH or value for name, value in each.items() if name.startswith(kinds)}
            for each in ordered
        ]

    theirs = variables(under_torchrun[1])
    for each in theirs:
        del each["TORCHELASTIC_ERROR_FILE"]
    assert variables(step.noted("worker")) == theirs
    assert step.result() == under_torchrun[0]
    assert len({each["draw"] for each in step.noted("worker")}) == 2
    dcp_to_torch_save(step.output("model") / "Format-Serving", whole := step.root / "whole.pt")
    assert sorted(torch.load(whole)) == ["rank0", "rank1"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("kill", "chief-p1 was killed by SIGKILL"), ("error", "chief-p1:\n(?s:.*)The labels are wrong")],
)
def test_the_error_names_the_first_cause_and_not_the_lost_peer(step, fault, cause):
    with pytest.raises(JobError, match=cause):
        step.train("torch_loops", Replicas(processes_per_worker=2, max_restarts=0), faults={"1:1": fault})


@pytest.mark.parametrize(("left_out", "fix"), [("joins", "init_process_group()"), ("wraps", "different gradients")])
def test_separate_models_are_named_long_before_the_end(step, capfd, left_out, fix):
    with pytest.raises(JobError, match="The labels are wrong"):
        step.train("torch_loops", TWO, faults={"0:5": "error"}, **{left_out: False})
    (warning,) = [line for line in capfd.readouterr().err.splitlines() if "SEPARATE MODEL" in line]
    assert fix in warning


def test_a_process_for_each_gpu_needs_gpus(step):
    with pytest.raises(JobError, match="chief has no GPU"):
        step.train("torch_loops", Replicas(processes_per_worker="gpu"))


def test_the_workers_of_a_trial_find_each_other_and_all_their_files_are_kept(step):
    rows = step.tune("torch_loops", 1, Search(workers_per_trial=2, keep_best=1))
    kept = best_trial_dir(str(step.output("tuner_results")))
    assert [row["score"] for row in rows] == [3.0, 6.0]
    assert [torch.load(f"{kept}/{rank}.pt").item() for rank in (0, 1)] == [1.0, 2.0]
