"""Pruners, samplers, warm starts and trial groups, through whole steps."""

import json

import pytest
from tfx import v1 as tfx

from tests.e2e.test_vertex import VERTEX
from tests.support.steps import MODULES
from tfx_flock import JobError, Search, Tuner
from tfx_flock.search.ledger import TrialStatus


def test_a_custom_loop_is_pruned_through_report_progress(step):
    rows = step.tune(parallel=1, search=Search(pruner="asha"), steps=4)
    assert [row["x"] for row in rows] == [0]
    assert [(noted["x"], noted["step"]) for noted in step.noted("step")] == [(0, 1), (0, 2), (0, 3), (0, 4)]
    assert step.ledger().counts[TrialStatus.PRUNED] == 5


@pytest.mark.parametrize(("keras", "pruner"), [("keras", "asha"), ("tf_keras", "median")])
def test_poor_keras_trials_stop_between_epochs(step, keras, pruner):
    config = {"keras": keras, "tuner": "RandomSearch", "options": {"max_trials": 8}, "epochs": 4}
    rows = step.tune("keras_search", 1, Search(pruner=pruner, sampler="tpe"), **config)

    trials = step.ledger().trials.values()
    pruned = [trial for trial in trials if trial.status is TrialStatus.PRUNED]
    assert pruned
    assert all(len(trial.curve) < 4 and trial.score == min(trial.curve.values()) for trial in pruned)
    assert len(step.noted("epoch")) == sum(len(trial.curve) for trial in trials)
    assert len(rows) == 8 - len(pruned)


def test_several_objectives_publish_the_pareto_front(step):
    config = {"keras": "keras", "tuner": "RandomSearch", "options": {"max_trials": 3}, "objective": ["val_loss", "mae"]}
    rows = step.tune("keras_search", search=Search(sampler="nsga2"), **config)
    front = json.loads((step.output("tuner_results") / "pareto_front.json").read_text())
    assert front["directions"] == {"val_loss": "min", "mae": "min"}
    best = next(trial for trial in front["trials"] if trial["trial_id"] == rows[0]["trial_id"])
    assert sum(best["objectives"].values()) == pytest.approx(rows[0]["score"])


def test_a_daily_pipeline_starts_from_yesterdays_best_through_a_resolver(step):
    def run_day(seed, ours):
        types = tfx.types.standard_artifacts
        examples = tfx.dsl.Importer(
            str(step.root / "examples"), types.Examples, properties={"split_names": '["train", "eval"]'}
        )
        earlier = tfx.dsl.Resolver(
            strategy_class=tfx.dsl.experimental.LatestArtifactStrategy, results=tfx.dsl.Channel(type=types.TunerResults)
        )
        extras = {"warm_start": earlier.outputs["results"], "search": Search(warm_start_trials=2)} if ours else {}
        tuner = (Tuner if ours else tfx.components.Tuner)(
            examples=examples.outputs["result"],
            module_file=str(MODULES / "toy_search.py"),
            custom_config={
                "notes": str(step.notes),
                "oracle": "random",
                "trials": 3,
                "seed": seed,
                "directory": str(step.root / "kt"),
            },
            **extras,
        )
        metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config(str(step.root / "metadata.db"))
        tfx.orchestration.LocalDagRunner().run(
            tfx.dsl.Pipeline("daily", str(step.root / "root"), metadata, [examples, earlier, tuner])
        )
        return [trial["x"] for trial in step.noted("started")[-3:]]

    assert len(run_day(10, ours=True)) == 3, "the first day has nothing to start from"
    stock_day = run_day(20, ours=False)
    next_day = run_day(30, ours=True)
    assert next_day[:2] == sorted(stock_day)[:2]
    assert run_day(40, ours=True)[:2] == sorted(next_day)[:2]


@pytest.mark.parametrize(("keras", "on_vertex", "trials"), [("keras", False, 2), ("tf_keras", True, 1)])
def test_a_group_trains_each_trial_in_sync_and_restarts_as_one(step, emulator, keras, on_vertex, trials):
    config = {"keras": keras, "tuner": "RandomSearch", "options": {"max_trials": trials}, "epochs": 3}
    step.backend = VERTEX if on_vertex else None
    together = step.tune(
        "keras_search", 1, Search(workers_per_trial=2, checkpoint_interval=0), die_at_epoch=1, **config
    )

    assert {epoch["replicas"] for epoch in step.noted("epoch")} == {2}
    assert len({epoch["pid"] for epoch in step.noted("epoch")}) == 4, "both members were replaced"
    assert [len(trial.attempts) for trial in step.ledger().trials.values()] == [2, 1][:trials]
    assert len(step.noted("epoch")) == 2 * trials * 3
    step.execution, step.backend = 2, None
    alone = step.tune("keras_search", 1, **config)
    assert [row["score"] for row in together] == pytest.approx([row["score"] for row in alone], rel=1e-4)


def test_a_groups_error_is_reported_once(step):
    with pytest.raises(JobError, match=r"No trial completed \(1 failed\)[\s\S]*ZeroDivisionError"):
        step.tune(parallel=1, search=Search(workers_per_trial=2), fault="raise", trials=1)
    assert len(step.ledger().trials["0"].attempts) == 1
