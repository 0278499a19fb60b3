"""What a release stored must open whole in every later one. Never rewrite a fixture: add one for a new version."""

import math
import shutil
from pathlib import Path

import keras_tuner
import pytest

from tests.unit.test_oracles import oracle, points, run, wide
from tfx_flock import load_search
from tfx_flock.oracles.bridge import Bridge
from tfx_flock.report import status
from tfx_flock.storage import Location

V1 = Path(__file__).parent.parent / "data/state-v1"


def test_version_1_is_read_whole():
    trials = load_search(V1)
    assert list(trials.status) == ["completed", "failed", "diverged", "pruned", "completed", "waiting"]
    assert list(trials.score) == pytest.approx(
        [3.45, math.nan, math.nan, 9.5, 1.2968948351988385, math.nan], nan_ok=True
    )
    assert (trials.attempts[3], trials.error[1].endswith("ValueError: boom")) == (2, True)
    step = status.describe(Location.of(V1))
    assert (step["title"], step["state"], step["search"]["end_reason"]) == ("example-Tuner", "succeeded", "timeout")
    assert step["search"]["best"]["values"] == {"kind": "b", "depth": 1, "rate": 0.2, "x": 0.8112793523490414}


def test_version_1_is_resumed_and_extended(tmp_path):
    state = shutil.copytree(V1, tmp_path / "state")
    search = run(
        state, Bridge(oracle(keras_tuner.oracles.RandomSearchOracle, wide, declared=False, max_trials=8)), wide
    )
    assert [point["x"] for point in points(search)][:6] == list(load_search(V1)["params.x"])
    assert [len(trial.attempts) for trial in search.ledger.trials.values()] == [1, 1, 1, 2, 1, 2, 1, 1]
