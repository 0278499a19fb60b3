"""Notices, retries, and what a step says when it resumes. tests/parity/test_interruptions.py has the drawn kills."""

import json
import shutil

import pytest
import tensorflow as tf

from tests.support import interruptions
from tests.support.steps import MODULES, Steps, write_examples
from tfx_flock import JobError, Replicas, Search
from tfx_flock.search.events import Outcome
from tfx_flock.storage import notes

VERSION_2 = MODULES.parent / "data/recovery-v2"


def epochs(step):
    return [noted["epoch"] for noted in step.noted("epoch")]


def test_a_notice_inside_an_epoch_repeats_no_step(step, capfd):
    config = {"style": "one_long_epoch", "keras": "keras"}
    wanted, steps = interruptions.calm(step, "trainer", 1, **config)
    found = interruptions.run(step, "trainer", 1, faults=[[5, "SIGTERM", "chief's replica"]], **config)

    assert (interruptions.differences(found, wanted), interruptions.steps_taken(step)) == ({}, steps)
    assert "resumes after step" in capfd.readouterr().err
    assert (step.state / "recovery").names() == []


@pytest.mark.parametrize("exits", [True, False])
def test_the_user_s_handler_runs_and_does_not_end_training(step, exits):
    step.train("mishaps", case="own_handler", exits=exits)
    assert (step.result(), len(step.noted("handled")), epochs(step).count(1)) == (4, 1, 1)


def test_a_loop_that_the_user_s_handler_has_stopped_is_run_again(step):
    step.train("mishaps", case="own_handler_and_own_loop")
    assert (step.result(), len(step.noted("began"))) == (4, 2)


@pytest.mark.parametrize("case", ["own_handler", "own_handler_and_own_loop"])
def test_a_notice_is_no_trial_s_fault(step, case):
    (row,) = step.tune("mishaps", 1, Search(max_crashes_per_trial=1), case=case, exits=True)
    (trial,) = step.ledger().trials.values()
    assert (row["score"], [attempt.outcome for attempt in trial.attempts]) == (4, [Outcome.LOST, Outcome.COMPLETED])


def test_what_has_no_seed_is_drawn_again_alike_or_is_named(step, capfd):
    step.train("mishaps", case="unseeded")

    first, second = ({name: noted[name] for name in ("rows", "weights")} for noted in step.noted("split"))
    assert (first, step.result(), epochs(step)) == (second, 4 * 16, [0, 1, 2, 0, 2, 3])
    assert "cannot be replayed" in capfd.readouterr().err


@pytest.mark.parametrize("changed", [None, "witness.py", "late_neighbour.py", "examples"])
def test_a_retried_trainer_resumes_unless_its_code_or_its_examples_have_changed(step, changed):
    shutil.copy(MODULES / "witness.py", step.root)
    (step.root / "late_neighbour.py").touch()
    module = {"module_file": shutil.copy(MODULES / "mishaps.py", step.root)}
    with pytest.raises(JobError, match="ZeroDivisionError"):
        step.train("mishaps", properties=module, case="fails_once")
    if changed == "examples":
        write_examples(step.root / "examples", range(1, 9))
    elif changed:
        with open(step.root / changed, "a") as file:
            file.write("SCALE = 2\n")
    step.train("mishaps", properties=module, case="fails_once")
    assert (step.result(), epochs(step)[3:]) == (4, [0, 1, 2, 3] if changed else [0, 2, 3])


def test_checkpoints_of_version_2_resume(step, capfd):
    """They are of a fit that had finished, and of one that had three of its five epochs."""
    module = {"module_file": str(VERSION_2 / "module.py")}
    (step.notes / "fail-at").write_text("tf_keras 0")
    with pytest.raises(JobError, match="ZeroDivisionError"):
        step.train("", properties=module)
    for file in VERSION_2.glob("*.zip"):
        (step.state / "recovery" / step.run().invocation.read().plan.lineage / file.name).upload(file)
    (step.notes / "fail-at").unlink()
    (step.notes / "epochs").write_text("." * 8)  # The checkpoints name this file, and do not hold it.
    step.train("", properties=module)

    said = capfd.readouterr().err
    assert "had finished, and is restored" in said
    assert "resumes after epoch 3" in said
    for found, wanted in zip(step.result(), json.loads((VERSION_2 / "stock-result.json").read_text()), strict=True):
        assert tf.nest.flatten(found) == pytest.approx(tf.nest.flatten(wanted), rel=1e-4)


def test_only_losses_with_no_checkpoint_between_them_count(step):
    step.train("mishaps", Replicas(max_restarts=1), case="dies_at_every_epoch")
    assert (step.result(), len(step.noted("began"))) == (4, 4)

    search = Search(max_crashes_per_trial=2, checkpoint_interval=0)
    assert Steps(step.root / "search").tune("mishaps", 1, search, case="dies_at_every_epoch")[0]["score"] == 4


def test_a_finished_model_outlives_a_worker(step):
    step.train("mishaps", Replicas(workers=2, max_restarts=0), case="worker_dies_after_the_chief")
    assert (step.result(), len(step.noted("began"))) == (1, 2)


def test_a_finished_model_outlives_the_job_s_notes(step, monkeypatch, capfd):
    write = notes.Note.write

    def fail_to_close(note, content, **options):
        if isinstance(content, notes.Closed):
            raise OSError("no space")
        write(note, content, **options)

    monkeypatch.setattr(notes.Note, "write", fail_to_close)
    step.train("mishaps", case="worker_dies_after_the_chief")
    assert step.result() == 1
    assert "could not record how the job ended" in capfd.readouterr().err
