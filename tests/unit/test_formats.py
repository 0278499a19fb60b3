"""What a release stored must open whole in every later one. Never rewrite a fixture: add one for a new version."""

import gzip
import json
import math
import shutil
from pathlib import Path

import keras_tuner
import pytest

from tests.support.scheduling import points, run, scheduler
from tests.support.spaces import oracle, wide
from tests.support.steps import MODULES
from tfx_flock import DataError, JournalError, load_best_model, load_curves, load_search
from tfx_flock.report import sources, status
from tfx_flock.search import events
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Note
from tfx_flock.storage.run import Run, State
from tfx_flock.tracking.delivery import Sent

V1 = Path(__file__).parent.parent / "data/state-v1"
RESULTS_V1 = V1.with_name("results-v1")


def test_version_1_is_read_whole():
    trials = load_search(V1)
    assert list(trials.status) == ["completed", "failed", "diverged", "pruned", "completed", "waiting"]
    assert list(trials.score) == pytest.approx(
        [3.45, math.nan, math.nan, 9.5, 1.2968948351988385, math.nan], nan_ok=True
    )
    assert (trials.attempts[3], trials.error[1].endswith("ValueError: boom")) == (2, True)
    step = status.describe(State(Location.of(V1)))
    assert (step.title, step.state, step.search.end_reason) == ("example-Tuner", "succeeded", "timeout")
    assert step.search.best.values == {"kind": "b", "depth": 1, "rate": 0.2, "x": 0.8112793523490414}


def test_version_1_is_resumed_and_extended(tmp_path, mended):
    state = shutil.copytree(V1, tmp_path / "state")
    search = run(
        state, scheduler(oracle(keras_tuner.oracles.RandomSearchOracle, wide, declared=False, max_trials=8)), wide
    )
    assert [point["x"] for point in points(search)][:6] == list(load_search(V1)["params.x"])
    assert [len(trial.attempts) for trial in search.ledger.trials.values()] == [1, 1, 1, 2, 1, 2, 1, 1]


def test_version_1_events_are_written_as_they_were():
    """Fields that are empty may be left out, as version 1 readers allow."""

    def spelt(event):
        return json.dumps({name: value for name, value in event.items() if value not in (None, [], {})}, sort_keys=True)

    files = V1.glob("journal/*.json")
    stored = [e for file in files for batch in json.loads(file.read_text().partition("\n")[2]) for e in batch["events"]]
    assert len({event["event"] for event in stored}) >= 8
    assert [spelt(events.to_json(events.from_json(event))) for event in stored] == list(map(spelt, stored))


@pytest.mark.parametrize("budget", [6.0, math.inf])
def test_a_budget_that_is_no_int_is_stored_as_it_was_given(budget):
    """Its text sets the width of trial ids."""
    signature = events.Signature("oracle", events.Objective("loss", "min", {}), [], {})
    opened = events.Opened(run="1", signature=signature, seed=1, max_trials=budget, workers=1)
    assert repr(events.from_json(json.loads(json.dumps(events.to_json(opened)))).max_trials) == repr(budget)


def test_an_event_that_could_not_be_read_is_not_written():
    with pytest.raises(JournalError, match="cannot be recorded"):
        events.to_json(events.Progressed(trial="0", step="first", value=1.0))


def test_version_1_of_tuner_results_opens_with_nothing_beside_it(monkeypatch):
    monkeypatch.syspath_prepend(MODULES)
    import kept_models

    trials, rows = load_search(RESULTS_V1), json.loads((RESULTS_V1 / "tuner_results.json").read_text())
    assert list(trials.status) == ["completed"] * 4
    assert sorted(trials.score) == sorted(row["score"] for row in rows)
    assert (trials["confirmed.mean"].count(), len(load_curves(RESULTS_V1))) == (3, 4 * 6 * 4)
    assert sources.search(RESULTS_V1).cost.money > 0
    model = load_best_model(RESULTS_V1, kept_models.Line({"keras": "keras"}))
    assert kept_models.loss_of(model) == pytest.approx(rows[0]["score"], rel=1e-4)


def test_an_artifact_that_only_points_at_its_journal_opens_with_it_or_without(tmp_path):
    state = shutil.copytree(V1, tmp_path / "state")
    (results := tmp_path / "results").mkdir()
    (results / "state_directory.json").write_text(json.dumps({"version": 1, "time": 1.0, "uri": str(state)}))
    (results / "tuner_results.json").write_text('[{"trial_id": "4", "score": 1.25, "kind": "b"}]')
    assert len(load_search(results)) == 6
    shutil.rmtree(state)
    assert load_search(results)[["trial_id", "score", "params.kind"]].values.tolist() == [["4", 1.25, "b"]]


@pytest.mark.parametrize(
    ("change", "problem"),
    [(lambda data: data[:-20], "is damaged"), (lambda _: gzip.compress(b'{"version": 2}'), "has version 2")],
)
def test_a_record_that_cannot_be_read_whole_is_refused(tmp_path, change, problem):
    (tmp_path / "search.jsonl.gz").write_bytes(change((RESULTS_V1 / "search.jsonl.gz").read_bytes()))
    with pytest.raises(DataError, match=problem):
        load_search(tmp_path)


def test_version_1_of_a_listeners_and_a_trainers_notes_is_read_whole():
    run = Run(Location.of(V1.with_name("tracked-v1")))
    assert Note(run.place / "told.json", Sent).read() == Sent(["ab-0"], {"ab": {"best_score": 1}, "ab-1": {"loss": 2}})
    (point,) = run.curve_part(0).read().points
    assert (point.step, math.isnan(point.metrics["loss"]), run.final_weights.read().restored.done) == (1, True, 3)
