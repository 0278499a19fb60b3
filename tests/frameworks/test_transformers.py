"""transformers.Trainer and XGBoost in whole steps, beside torchrun and stock TFX."""

import os

import pytest
import xgboost

from tests.modules import boosted_trees
from tests.support import torchrun
from tfx_flock import DataError, Replicas, Search, best_trial_dir, load_best_model
from tfx_flock.search.events import TrialStatus


def test_two_workers_give_torchruns_best_model_through_a_kill_and_a_notice(step, capfd):
    calm = torchrun.run("tests.modules.text_classifier", step.root / "torchrun", 2)
    step.train("text_classifier", Replicas(workers=2), faults={"1:9": "kill", "0:13": "notice"})

    assert calm["loss"] != calm["losses"][-2], "The best epoch should not be the last."
    assert step.result() == calm
    assert [each["step"] for each in step.noted("step") if each["rank"] == 1] == [*range(10), *range(8, 20)]
    assert step.outputs["model"][0].get_float_custom_property("metrics/eval_loss") == calm["loss"]
    assert "WARNING" not in "".join(
        line for line in capfd.readouterr().err.splitlines() if line.startswith("[Trainer]")
    )

    step.execution += 1
    step.train("text_classifier", Replicas(workers=2, stall_timeout=30), is_unchanged=True)
    assert step.result() == calm


def test_a_search_resumes_a_killed_trial_prunes_and_keeps_the_best_model(step):
    stock = step.stock().tune("text_classifier")
    search = Search(pruner="asha", reduction_factor=2, keep_best=1)
    rows = step.tune("text_classifier", 1, search, faults={"0:18": "kill"})

    assert (rows[0]["rate"], rows[0]["score"]) == (stock[0]["rate"], stock[0]["score"])
    assert [each["step"] for each in step.noted("step") if each["name"] == "0.01"] == [*range(19), *range(16, 40)]
    assert TrialStatus.PRUNED in [trial.status for trial in step.ledger().trials.values()]
    assert "model.safetensors" in os.listdir(best_trial_dir(str(step.output("tuner_results"))))


def test_the_best_trials_own_files_are_kept(step, capfd):
    rows = step.tune("boosted_trees", 2, Search(keep_best=2))
    results = str(step.output("tuner_results"))

    for rank in (0, 1):
        (model := xgboost.XGBRegressor()).load_model(os.path.join(best_trial_dir(results, rank), "model.json"))
        assert boosted_trees.error_of(model) == rows[rank]["score"]
    assert len(os.listdir(step.output("tuner_results") / "trials")) == 2
    assert "has no weights" not in capfd.readouterr().err
    with pytest.raises(DataError, match="call best_trial_dir"):
        load_best_model(results, lambda hp: None)
