"""What every scheduler must do. A new line in `SAMPLERS` or `PRUNERS` is tested here with no change to this file."""

import math
from concurrent.futures import ThreadPoolExecutor

import keras_tuner as kt
import pytest

from tests.support.scheduling import points, run, scheduler
from tests.support.searches import Driver
from tests.support.spaces import conditional, every_kind, oracle, wide
from tfx_flock.search import events
from tfx_flock.search.messages import Progress
from tfx_flock.search.scheduler import Decision
from tfx_flock.search.space import Declaration
from tfx_flock.settings.algorithms import PRUNERS, SAMPLERS

pytestmark = pytest.mark.usefixtures("mended")
KINDS = {
    "random": {},
    "grid": {"kind": kt.oracles.GridSearchOracle},
    "bayesian": {"kind": kt.oracles.BayesianOptimizationOracle},
    **{name: {"sampler": name} for name in SAMPLERS},
    **{f"{name} pruner": {"pruner": name} for name in PRUNERS},
    "both auto": {"sampler": "auto", "pruner": "auto"},
}
DRAWS_AFRESH = {"auto", "both auto", "tpe"}
"""After a restart these know every result, and draw other random numbers."""


def build(function, kind=kt.oracles.RandomSearchOracle, sampler=None, pruner=None, **options):
    if kind is kt.oracles.BayesianOptimizationOracle:  # Each fit of its model takes a second.
        options["num_initial_points"] = options["max_trials"] - 2
    return scheduler(oracle(kind, function, **options), sampler, pruner)


@pytest.fixture(params=KINDS)
def name(request):
    return request.param


@pytest.fixture
def make(name):
    return lambda function, **options: build(function, **KINDS[name], **options)


def record(search):
    return [(trial.values, trial.status, trial.score, trial.curve) for trial in search.ledger.trials.values()]


def test_points_keep_to_the_space(tmp_path, make, name):
    tried = points(run(tmp_path, make(every_kind, max_trials=40, seed=1), every_kind, 4, steps=3))
    for point in tried:
        assert point["units"] in {"a": (8, 16, 24, 32), "b": (100, 101, 102)}[point["kind"]]
        assert point["batch"] in (4, 8, 16, 32, 64)
        assert point["stepped"] in (0, 0.25, 0.5, 0.75, 1)
        assert (point["fixed"], point["width"] in (16, 32, 64), 0.5 <= point["keep"] <= 0.99) == ("same", True, True)
        assert [type(point[name]) for name in ("units", "batch", "stepped", "flag")] == [int, int, float, bool]
    assert len(tried) == 40
    assert sum(point["rate"] < 1e-2 for point in tried) >= 15, "a linear scale would give about none"


def test_resuming_changes_no_point_and_no_verdict_even_with_no_seed(tmp_path, make, name):
    first = run(tmp_path / "a", make(wide, max_trials=30), wide, stop_after=17, steps=4)
    resumed = run(tmp_path / "a", make(wide, max_trials=30), wide, steps=4, run="run-2")
    unbroken = run(tmp_path / "b", make(wide, max_trials=30, seed=first.ledger.opened.seed), wide, steps=4)
    same = 17 if name in DRAWS_AFRESH else 30
    assert record(resumed)[:same] == record(unbroken)[:same]
    assert len({str(point) for point in points(resumed)}) == 30


def test_a_larger_max_trials_extends_a_finished_search(tmp_path, make):
    first, second = (run(tmp_path, make(wide, max_trials=count), wide, 3, run=str(count)) for count in (9, 14))
    assert points(second)[:9] == points(first)
    assert len({str(point) for point in points(second)}) == len(second.ledger.ranked()) == 14


def test_a_small_space_is_tried_once_over_and_then_the_search_ends(tmp_path, make):
    search = run(tmp_path, make(conditional, max_trials=99, seed=1), conditional, 5)
    assert len({(p["kind"], p.get("depth"), p["rate"]) for p in points(search)}) == len(points(search)) == 12
    assert (search.ledger.ended.reason, search.ledger.best.score) == ("completed", 1.1)


def test_a_space_that_the_trials_declare_is_varied(tmp_path, make):
    search = run(tmp_path, make(wide, declared=False, max_trials=12, seed=1), wide, 3, space_may_grow=True)
    assert len({point["x"] for point in points(search)}) > 5


def test_a_bad_result_costs_that_trial_alone(tmp_path, make):
    search = Driver(tmp_path, make(wide, max_trials=9, seed=1), max_consecutive_errors=None)
    unreadable = Declaration("Nope", {"name": "n", "conditions": []})
    for result, status in (
        ({"declarations": [unreadable]}, "failed"),
        ({"reports": []}, "failed"),
        ({"outcome": "rejected"}, "failed"),
        ({"loss": math.nan}, "diverged"),
        ({"loss": -math.inf}, "diverged"),
        ({"loss": 0.1, "outcome": "pruned"}, "pruned"),
        *[({"loss": 0.5}, "completed")] * 3,
    ):
        trial = search.ask("a/1")
        search.coordinator.progress(Progress(*search.lease("a/1"), 1, result.get("loss", 1.0)))
        search.finish("a/1", **result)
        assert trial.status == status
    assert (search.ask("a/1"), search.ledger.best.score) == (None, 0.5)


def test_a_step_always_gets_the_same_answer_even_while_another_call_runs(tmp_path, make):
    search = run(tmp_path, made := make(wide, max_trials=40, seed=1), wide, stop_after=6, steps=3)
    trials = [search.ask(f"w{number}/1").id for number in range(8)]

    def answers():
        return [made.on_progress(events.Progressed(trial=id, step=1, value=4 - n / 2)) for n, id in enumerate(trials)]

    with ThreadPoolExecutor(1) as thread:
        suggested, first = thread.submit(lambda: [made.suggest() for _ in range(9)]), answers()
    assert all(isinstance(event, events.Proposed) for event in suggested.result())
    assert answers() == first


@pytest.mark.parametrize("pruner", PRUNERS)
@pytest.mark.parametrize(("direction", "sign"), [("min", 1), ("max", -1)])
def test_a_pruner_stops_the_poor_and_keeps_the_good(tmp_path, pruner, direction, sign):
    search = Driver(tmp_path, build(wide, pruner=pruner, objective=kt.Objective("loss", direction), max_trials=9))

    def is_stopped(level):
        search.ask("a/1")
        reports = (Progress(*search.lease("a/1"), step, sign * level) for step in range(1, 10))
        stopped = Decision.STOP in map(search.coordinator.progress, reports)
        search.finish("a/1", sign * level, "pruned" if stopped else "completed")
        return stopped

    assert [is_stopped(level) for level in (5.0, 4.0, 3.0, 9.0, 1.0)] == [False, False, False, True, False]
