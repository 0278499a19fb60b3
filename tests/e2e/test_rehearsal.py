"""A rehearsal finds a module's mistakes in a few batches, with no job."""

import json
import os

import pytest

import tfx_flock
from tests.e2e.test_vertex import VERTEX
from tests.support.steps import MODULES
from tfx_flock import JobError, Search, cli

MODULE = MODULES / "rehearsed.py"


@pytest.fixture
def rehearse(step, monkeypatch):
    monkeypatch.chdir(step.root)
    return lambda config, **options: tfx_flock.rehearse(
        MODULE, custom_config={"notes": str(step.notes), **config}, **options
    )


@pytest.mark.parametrize("keras", ["keras", "tf_keras"])
def test_both_functions_take_a_few_batches_at_the_default_point_and_leave_nothing(step, rehearse, capsys, keras):
    before = set(step.root.rglob("*"))
    rehearse({"keras": keras, "loads": keras == "tf_keras"}, search=Search(keep_best=1))
    assert [(each["rate"], each["steps"]) for each in step.noted("fitted")] == [(0.01, 3), (0.01, 6)], (
        "run_fn validates only now and then"
    )
    assert "run_fn passed in" in capsys.readouterr().err
    assert set(step.root.rglob("*")) - before == {step.notes / "fitted.jsonl"}


def test_the_tuner_finds_a_wrong_save_path_before_it_starts_machines(step, emulator):
    step.backend = VERTEX
    with pytest.raises(JobError, match=r"rehearsal of run_fn failed:\nrun_fn returned without a model"):
        step.tune("rehearsed", properties={"flock_rehearse": "true"}, wrong_path=True)
    assert (emulator.jobs, step.output("best_hyperparameters").exists()) == ([], False)


def test_the_search_after_a_rehearsal_is_the_same_search(step, capfd):
    rows = step.tune(properties={"flock_rehearse": "true"}, oracle="random", seed=1)
    assert "the module has no run_fn" in capfd.readouterr().err
    step.execution, step.backend = 2, tfx_flock.Local(in_process=True)
    assert rows == step.tune(parallel=1, oracle="random", seed=1)


def test_code_that_refuses_so_few_steps_gets_its_own(step, rehearse):
    rehearse({"needs_steps": True}, train_args={"num_steps": 5000})
    assert [each["steps"] for each in step.noted("given")] == [3, 5000]


def test_an_objective_that_only_some_epochs_have_is_found(step):
    config = {"notes": str(step.notes), "fit": {"validation_freq": 5, "epochs": 10}}
    with pytest.raises(JobError, match="logged in only 1 of 2 epochs"):
        tfx_flock.rehearse(MODULES / "usual_mistakes.py", custom_config=config)


def test_code_that_goes_on_is_ended_with_its_line(step):
    (step.root / "model.py").write_text("import time\n\ndef run_fn(fn_args):\n    while True: time.sleep(1)\n")
    with pytest.raises(JobError, match=r'still running after 8 s, at:\n.*model.py", line 4'):
        tfx_flock.rehearse(step.root / "model.py", timeout=8)


def test_the_command_names_a_mistake(step, capsys):
    (config := step.root / "config.json").write_text(
        json.dumps({"notes": str(step.notes), "objective": "val_acc"}), "utf-8-sig"
    )
    assert cli.main(["rehearse", os.fspath(MODULE), "--custom-config", str(config)]) == 1
    assert "'val_acc' is not among the trial's metrics, which are: loss, val_loss" in capsys.readouterr().err
    assert cli.main(["rehearse", os.fspath(MODULES / "witness.py")]) == 1
    assert "has no function" in capsys.readouterr().err
