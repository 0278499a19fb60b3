"""Real keras-tuner oracles under the coordinator, compared with themselves under the stock serial loop."""

import itertools
import random
from decimal import Decimal

import keras_tuner as kt
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras_tuner.engine.hyperparameters import Float

from tests.support.scheduling import points, run, scheduler
from tests.support.searches import Driver
from tests.support.spaces import LOSS, baseline, every_kind, finite, oracle, stock_points, wide
from tfx_flock import ConfigError, JournalError
from tfx_flock.compat import hyperparameters
from tfx_flock.search import events, journal
from tfx_flock.storage.location import Location

pytestmark = pytest.mark.usefixtures("mended")


class Unsaved(kt.Oracle):
    """Has state that it never saves, and draws from the global generator."""

    count = 0

    def populate_space(self, trial_id):
        self.count += 1
        return {
            "status": "RUNNING",
            "values": {"kind": "a", "rate": np.float64(0.1), "x": np.random.rand() / self.count},
        }


class Unrepeatable(kt.Oracle):
    """Cannot be replayed, but saves its state as keras-tuner asks."""

    walk = ()

    def populate_space(self, trial_id):
        self.walk = [*self.walk, self.walk[-1] / 2 if self.walk else random.SystemRandom().random()]
        return {"status": "RUNNING", "values": {"kind": "a", "rate": 0.1, "x": self.walk[-1]}}

    def get_state(self):
        return {**super().get_state(), "walk": self.walk}

    def set_state(self, state):
        super().set_state(state)
        self.walk = state["walk"]


def run_baseline(folder, name, *args, **options):
    made, function = baseline(name)
    return run(folder, scheduler(made), function, *args, **options)


@pytest.mark.parametrize("name", ["random", "grid", "hyperband", "bayesian"])
def test_a_resumed_search_tries_the_points_of_an_unbroken_stock_one(tmp_path, name):
    run_baseline(tmp_path, name, stop_after=5)
    resumed = run_baseline(tmp_path, name, run="run-2")
    assert points(resumed) == stock_points()[name]
    assert all(trial.count("completed") == 1 for trial in resumed.ledger.trials.values())


def test_the_users_own_oracles_resume(tmp_path):
    run(tmp_path / "a", scheduler(oracle(Unsaved, wide, max_trials=6, seed=1)), wide, stop_after=3)
    resumed, unbroken = (
        run(tmp_path / name, scheduler(oracle(Unsaved, wide, max_trials=6, seed=1)), wide) for name in "ab"
    )
    assert points(resumed) == points(unbroken)

    run(tmp_path / "c", scheduler(oracle(Unrepeatable, wide, max_trials=6)), wide, stop_after=3)
    walk = [
        point["x"] for point in points(run(tmp_path / "c", scheduler(oracle(Unrepeatable, wide, max_trials=6)), wide))
    ]
    assert walk == [walk[0] / 2**step for step in range(6)]


def test_more_hyperband_iterations_extend_it_too(tmp_path):
    def search(count):
        made = oracle(kt.oracles.HyperbandOracle, wide, max_epochs=4, factor=2, hyperband_iterations=count)
        return run(tmp_path, scheduler(made), wide, 3, run=str(count))

    assert 2 * len(points(search(1))) == len(points(search(2)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"function": lambda hp: hp.Int("a", 1, 31)},
            ["a: was Int(max_value=30", "now Int(max_value=31", "b: was Int", "now absent"],
        ),
        ({"objective": kt.Objective("loss", "max")}, ["objective: was", "'max'"]),
        ({"kind": kt.oracles.GridSearchOracle}, ["was RandomSearchOracle, now GridSearchOracle"]),
    ],
)
def test_a_changed_search_is_refused_with_the_difference(tmp_path, change, words):
    original = {"kind": kt.oracles.RandomSearchOracle, "function": finite}
    run(tmp_path, scheduler(oracle(**original)), finite, stop_after=1)
    with pytest.raises(JournalError) as refusal:
        Driver(tmp_path, scheduler(oracle(**{**original, **change})))
    assert [word for word in words if word not in str(refusal.value)] == []


@pytest.mark.parametrize("name", ["grid", "late grid", "growing grid"])
@pytest.mark.parametrize("workers", [2, 4, 7])
def test_a_parallel_grid_has_the_points_of_a_serial_one(tmp_path, name, workers):
    def used(point):
        return sorted((name, value) for name, value in point.items() if name != "late" or point["first"] >= 2)

    search = run_baseline(tmp_path, name, workers, space_may_grow=True)
    assert sorted(map(used, points(search))) == sorted(map(used, stock_points()[name]))
    assert search.widest == workers


def test_a_parallel_random_search_of_a_late_space_has_the_serial_points(tmp_path):
    assert points(run_baseline(tmp_path, "late random", 4, space_may_grow=True)) == stock_points()["late random"]


def test_random_search_covers_a_finite_space(tmp_path):
    search = run(tmp_path, scheduler(oracle(kt.oracles.RandomSearchOracle, finite, max_trials=999, seed=1)), finite, 4)
    assert sorted((point["a"], point["b"]) for point in points(search)) == list(
        itertools.product(range(1, 31), range(1, 6))
    )


def test_hyperband_gives_up_each_checkpoint_only_after_its_last_use(tmp_path):
    trials = run_baseline(tmp_path, "hyperband", 3).ledger.trials
    parents, spent = {trial.id: trial.values.get("tuner/trial_id") for trial in trials.values()}, set()
    for event in journal.Reader(Location.of(tmp_path / "journal")).read().events:
        if isinstance(event, events.Settled):
            assert parents[event.trial] not in spent
            spent |= set(event.spent)
    assert spent == set(parents)


def test_tpe_learns(tmp_path):
    made = oracle(kt.oracles.RandomSearchOracle, every_kind, max_trials=60, seed=1)
    scores = [trial.score for trial in run(tmp_path, scheduler(made, "tpe"), every_kind, 4).ledger.trials.values()]
    assert np.median(scores[-20:]) < np.median(scores[:12]) / 2


def test_several_objectives_give_the_pareto_front(tmp_path):
    def trade_off(hp):
        size, waste = hp.Int("size", 1, 4), hp.Int("waste", 0, 1)
        return {"cost": size + waste, "gain": size, "multi_objective": waste}

    objectives = [kt.Objective("cost", "min"), kt.Objective("gain", "max")]
    search = run(
        tmp_path,
        scheduler(
            oracle(kt.oracles.RandomSearchOracle, trade_off, objective=objectives, max_trials=60, seed=1), "nsga2"
        ),
        trade_off,
    )
    assert {tuple(trial.values.values()) for trial in search.ledger.pareto_front()} == {
        (size, 0) for size in range(1, 5)
    }


@pytest.mark.parametrize(
    ("name", "sampler"), [("random", None), ("random", "tpe"), ("hyperband", None), ("bayesian", None)]
)
def test_warm_points_that_fit_the_space_go_first(tmp_path, name, sampler):
    earlier = [
        {"kind": "b", "depth": 2, "rate": float(np.float32(0.1)), "x": 0.25, "gone": 1},
        {"kind": "a", "rate": 0.1, "x": 7.0},
        {"kind": "b", "depth": 2, "rate": 0.1, "x": 0.25},
        {"kind": "a", "depth": 3, "x": -1},
        {"kind": "a", "x": 0.125},
    ]
    tried = points(run(tmp_path, scheduler(baseline(name)[0], sampler, warm=earlier, count=2), wide, stop_after=4))
    own = [{key: value for key, value in point.items() if "/" not in key} for point in tried]
    assert own[:2] == [{"kind": "b", "depth": 2, "rate": 0.1, "x": 0.25}, {"kind": "a", "rate": 0.2, "x": -1.0}]
    assert own[2]["x"] != 0.125


def test_every_process_discovers_the_same_space(tmp_path):
    def build(hp):
        hp.Choice("kind", ["dense", "conv"])
        for layer in range(hp.Int("layers", 1, 50, parent_name="kind", parent_values=["conv"]) or 0):
            hp.Int(f"filters_{layer}", 1, 9)

    with hyperparameters.repeatable_discovery():
        tuners = [kt.RandomSearch(build, LOSS, directory=tmp_path) for _ in range(5)]
    assert {len(tuner.oracle.get_space().space) for tuner in tuners} == {3}


def test_a_sampler_does_not_silently_replace_hyperband():
    with pytest.raises(ConfigError, match="HyperbandOracle"):
        scheduler(baseline("hyperband")[0], "tpe")


def stepped(hp):
    return -hp.Float("dropout", 0.1, 0.3, step=0.1) - hp.Float(
        "rate", 1e-5, 1e-2, step=10, sampling="log", default=1e-3
    )


@pytest.mark.parametrize(
    ("kind", "sampler"),
    [
        (kt.oracles.GridSearchOracle, None),
        (kt.oracles.BayesianOptimizationOracle, None),
        *((kt.oracles.RandomSearchOracle, sampler) for sampler in (None, "tpe", "qmc", "cmaes", "nsga2")),
    ],
)
def test_a_stepped_space_is_tried_up_to_its_maximum_with_no_point_twice(tmp_path, kind, sampler):
    run(tmp_path, scheduler(oracle(kind, stepped, max_trials=40, seed=1), sampler), stepped, 2, stop_after=8)
    search = run(tmp_path, scheduler(oracle(kind, stepped, max_trials=40, seed=1), sampler), stepped, 2, run="run-2")
    tried = sorted((point["dropout"], point["rate"]) for point in points(search))
    assert tried == list(itertools.product([0.1, 0.2, 0.3], [1e-5, 1e-4, 1e-3, 1e-2]))


@given(st.integers(-20, 20), st.integers(1, 30), st.integers(0, 40), st.integers(0, 4))
def test_a_stepped_float_has_the_values_of_decimal_arithmetic(start, stride, steps, places):
    low, step, high = (float(Decimal(number).scaleb(-places)) for number in (start, stride, start + stride * steps))
    hp = Float("x", low, high, step=step)
    values = list(hp.values)
    assert (len(values), values[0], values[-1]) == (steps + 1, low, high)
    assert [hp.prob_to_value(hp.value_to_prob(value)) for value in values] == values
