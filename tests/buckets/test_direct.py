"""`tune` with its root in a bucket, from which a cluster's replicas also get their code."""

import pytest

import tfx_flock
from tests.e2e.test_vertex import VERTEX
from tests.support.steps import MODULES
from tests.unit.test_listeners import Diary
from tfx_flock.tracking import delivery


@pytest.mark.parametrize("scheme", ["gs"])
def test_a_search_from_a_script_runs_on_a_cluster_and_is_followed(step, place, emulator, monkeypatch):
    for name in ("CLOSING_SECONDS", "STUCK_SECONDS"):  # The store shares its cores with other tests.
        monkeypatch.setattr(delivery, name, 120)
    config, diary = {"notes": str(step.notes), "trials": 2}, Diary()
    tuned = tfx_flock.tune(
        MODULES / "toy_search.py", root=place.uri, backend=VERTEX, custom_config=config, listeners=[diary]
    )
    assert (list(tuned.trials.score), tuned.report.startswith(place.uri)) == ([0.1, 1.1], True)
    assert diary.of("trial 1") == [("start",), ("end", "completed")]
