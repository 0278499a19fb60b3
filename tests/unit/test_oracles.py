"""Real keras-tuner oracles under the chief, compared with themselves under the stock serial loop."""

import itertools
import math
import random
from decimal import Decimal

import keras_tuner as kt
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.searches import Driver
from tfx_flock import ConfigError, JournalError
from tfx_flock.compat import hyperparameters
from tfx_flock.oracles import space
from tfx_flock.oracles.bridge import Bridge
from tfx_flock.oracles.optuna_pruner import OptunaPruner

pytestmark = pytest.mark.usefixtures("mended")
LOSS = kt.Objective("loss", "min")


def conditional(hp):
    kind = hp.Choice("kind", ["a", "b"])
    with hp.conditional_scope("kind", ["b"]):
        depth = hp.Int("depth", 1, 3)
    return (kind == "a") + (depth or 0) + hp.Choice("rate", [0.3, 0.1, 0.2], default=0.2)


def wide(hp):
    return conditional(hp) + (hp.Float("x", -1, 1) - 0.5) ** 2


def growing(hp):
    first = hp.Int("first", 0, 3)
    return first + (hp.Int("late", 0, 2) if first >= 2 else 0) + hp.Boolean("flag")


def finite(hp):
    return hp.Int("a", 1, 30) + hp.Int("b", 1, 5, sampling="log")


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


def oracle(kind, function, declared=True, **options):
    hp = kt.HyperParameters()
    if declared:
        function(hp)
    return kind(**{"objective": LOSS, "hyperparameters": hp, **options})


def run_one(search, worker, function):
    trial = search.ledger.leases[worker]
    hp = space.container(space.from_entries(search.ledger.space[: trial.space_size]), trial.values)
    loss = function(hp)
    search.finish(worker, loss, values=hp.values, declarations=space.to_entries(hp.space[trial.space_size :]))


def run(folder, bridge, function, workers=1, stop_after=None, **options):
    """Trials end in a shuffled order. Returns the driver, with `widest`: the most that ran at once."""
    search, shuffle = Driver(folder, bridge, **options), random.Random(1)
    search.widest = 0
    for _ in range(stop_after or 10_000):
        busy = [name for name in (f"w{number}/1" for number in range(workers)) if search.ask(name)]
        if not busy:
            break
        search.widest = max(search.widest, len(busy))
        run_one(search, shuffle.choice(busy), function)
    return search


def points(search):
    return [trial.values for trial in search.ledger.trials.values()]


def stock_points(folder, stock_oracle, function):
    class Serial(kt.Tuner):
        def run_trial(self, trial):
            return function(trial.hyperparameters)

    stock_oracle.verbose = 0
    Serial(stock_oracle, directory=folder).search()
    return [trial.hyperparameters.values for trial in stock_oracle.trials.values()]


ORACLES = {
    "random": lambda: oracle(kt.oracles.RandomSearchOracle, wide, max_trials=8, seed=5),
    "grid": lambda: oracle(kt.oracles.GridSearchOracle, conditional),
    "hyperband": lambda: oracle(kt.oracles.HyperbandOracle, wide, max_epochs=4, factor=2, seed=5),
    "bayesian": lambda: oracle(kt.oracles.BayesianOptimizationOracle, wide, max_trials=6, num_initial_points=4, seed=5),
}


@pytest.mark.parametrize("name", ORACLES)
def test_a_resumed_search_tries_the_points_of_an_unbroken_stock_one(tmp_path, name):
    function = conditional if name == "grid" else wide
    run(tmp_path, Bridge(ORACLES[name]()), function, stop_after=5)
    resumed = run(tmp_path, Bridge(ORACLES[name]()), function, run="run-2")
    assert points(resumed) == stock_points(tmp_path / "stock", ORACLES[name](), function)
    assert all(trial.count("completed") == 1 for trial in resumed.ledger.trials.values())


@pytest.mark.parametrize("sampler", [None, "qmc", "cmaes", "nsga2"])
def test_resuming_changes_no_point_even_with_no_seed(tmp_path, sampler):
    def bridge(seed=None):
        return Bridge(oracle(kt.oracles.RandomSearchOracle, wide, max_trials=30, seed=seed), sampler)

    run(tmp_path / "a", bridge(), wide, stop_after=17)
    resumed = run(tmp_path / "a", bridge(), wide, run="run-2")
    assert points(resumed) == points(run(tmp_path / "b", bridge(resumed.ledger.opened["seed"]), wide))


def test_the_users_own_oracles_resume(tmp_path):
    run(tmp_path / "a", Bridge(oracle(Unsaved, wide, max_trials=6, seed=1)), wide, stop_after=3)
    resumed, unbroken = (
        run(tmp_path / name, Bridge(oracle(Unsaved, wide, max_trials=6, seed=1)), wide) for name in "ab"
    )
    assert points(resumed) == points(unbroken)

    run(tmp_path / "c", Bridge(oracle(Unrepeatable, wide, max_trials=6)), wide, stop_after=3)
    walk = [point["x"] for point in points(run(tmp_path / "c", Bridge(oracle(Unrepeatable, wide, max_trials=6)), wide))]
    assert walk == [walk[0] / 2**step for step in range(6)]


@pytest.mark.parametrize("sampler", [None, "tpe"])
def test_a_larger_max_trials_extends_a_finished_search(tmp_path, sampler):
    first, second = (
        run(
            tmp_path,
            Bridge(oracle(kt.oracles.RandomSearchOracle, wide, max_trials=count), sampler),
            wide,
            3,
            run=str(count),
        )
        for count in (9, 14)
    )
    assert points(second)[:9] == points(first)
    assert len({point["x"] for point in points(second)}) == len(second.ledger.ranked()) == 14


def test_more_hyperband_iterations_extend_it_too(tmp_path):
    def search(count):
        made = oracle(kt.oracles.HyperbandOracle, wide, max_epochs=4, factor=2, hyperband_iterations=count)
        return run(tmp_path, Bridge(made), wide, 3, run=str(count))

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
    run(tmp_path, Bridge(oracle(**original)), finite, stop_after=1)
    with pytest.raises(JournalError) as refusal:
        Driver(tmp_path, Bridge(oracle(**{**original, **change})))
    assert [word for word in words if word not in str(refusal.value)] == []


@pytest.mark.parametrize(("function", "declared"), [(conditional, True), (conditional, False), (growing, False)])
@pytest.mark.parametrize("workers", [2, 4, 7])
def test_a_parallel_grid_has_the_points_of_a_serial_one(tmp_path, function, declared, workers):
    def used(point):
        return sorted((name, value) for name, value in point.items() if name != "late" or point["first"] >= 2)

    stock = stock_points(tmp_path / "stock", oracle(kt.oracles.GridSearchOracle, function, declared), function)
    search = run(
        tmp_path,
        Bridge(oracle(kt.oracles.GridSearchOracle, function, declared)),
        function,
        workers,
        space_may_grow=True,
    )
    assert sorted(map(used, points(search))) == sorted(map(used, stock))
    assert search.widest == workers


def test_a_parallel_random_search_of_a_late_space_has_the_serial_points(tmp_path):
    def make():
        return oracle(kt.oracles.RandomSearchOracle, wide, declared=False, max_trials=9, seed=2)

    assert points(run(tmp_path, Bridge(make()), wide, 4, space_may_grow=True)) == stock_points(
        tmp_path / "s", make(), wide
    )


def test_random_search_covers_a_finite_space(tmp_path):
    search = run(tmp_path, Bridge(oracle(kt.oracles.RandomSearchOracle, finite, max_trials=999, seed=1)), finite, 4)
    assert sorted((point["a"], point["b"]) for point in points(search)) == list(
        itertools.product(range(1, 31), range(1, 6))
    )


def test_hyperband_gives_up_each_checkpoint_only_after_its_last_use(tmp_path):
    run(tmp_path, Bridge(ORACLES["hyperband"]()), wide, 3)
    events = Driver(tmp_path, Bridge(ORACLES["hyperband"]())).session._writer.inherited.events
    parents = {e["trial"]: e["values"].get("tuner/trial_id") for e in events if e["event"] == "proposed"}
    spent = set()
    for event in (event for event in events if event["event"] == "settled"):
        assert parents[event["trial"]] not in spent
        spent |= set(event["spent"])
    assert spent == set(parents)


def every_kind(hp):
    hp.Fixed("fixed", "same")
    for kind in ("a", "b"):
        hp.Choice("kind", ["a", "b"])
        with hp.conditional_scope("kind", [kind]):
            hp.Int("units", *{"a": (8, 32, 8), "b": (100, 102)}[kind])
    hp.Int("batch", 4, 64, step=2, sampling="log")
    hp.Float("stepped", 0, 1, step=0.25)
    hp.Float("keep", 0.5, 0.99, sampling="reverse_log")
    hp.Choice("width", [64, 16, 32])
    return hp.Boolean("flag") + (math.log10(hp.Float("rate", 1e-6, 1, sampling="log")) + 4) ** 2


@pytest.mark.parametrize("sampler", ["tpe", "qmc", "cmaes", "nsga2"])
def test_samplers_keep_to_the_space(tmp_path, sampler):
    made = oracle(kt.oracles.RandomSearchOracle, every_kind, max_trials=40, seed=1)
    tried = points(run(tmp_path, Bridge(made, sampler), every_kind, 4))
    for point in tried:
        assert point["units"] in {"a": (8, 16, 24, 32), "b": (100, 101, 102)}[point["kind"]]
        assert point["batch"] in (4, 8, 16, 32, 64)
        assert point["stepped"] in (0, 0.25, 0.5, 0.75, 1)
        assert (point["fixed"], point["width"] in (16, 32, 64), 0.5 <= point["keep"] <= 0.99) == ("same", True, True)
        assert [type(point[name]) for name in ("units", "batch", "stepped", "flag")] == [int, int, float, bool]
    assert len(tried) == 40
    assert sum(point["rate"] < 1e-2 for point in tried) >= 15, "a linear scale would give about none"


def test_tpe_learns(tmp_path):
    made = oracle(kt.oracles.RandomSearchOracle, every_kind, max_trials=60, seed=1)
    scores = [trial.score for trial in run(tmp_path, Bridge(made, "tpe"), every_kind, 4).ledger.trials.values()]
    assert np.median(scores[-20:]) < np.median(scores[:12]) / 2


def test_several_objectives_give_the_pareto_front(tmp_path):
    def trade_off(hp):
        size, waste = hp.Int("size", 1, 4), hp.Int("waste", 0, 1)
        return {"cost": size + waste, "gain": size, "multi_objective": waste}

    objectives = [kt.Objective("cost", "min"), kt.Objective("gain", "max")]
    search = run(
        tmp_path,
        Bridge(oracle(kt.oracles.RandomSearchOracle, trade_off, objective=objectives, max_trials=60, seed=1), "nsga2"),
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
    tried = points(run(tmp_path, Bridge(ORACLES[name](), sampler, earlier, 2), wide, stop_after=4))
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
        Bridge(ORACLES["hyperband"](), "tpe")


@pytest.mark.parametrize("name", ["asha", "median"])
@pytest.mark.parametrize(("direction", "sign"), [("min", 1), ("max", -1)])
def test_pruners_stop_the_poor_and_keep_the_good(name, direction, sign):
    pruner = OptunaPruner(name, direction)
    for number, level in enumerate((5, 4, 3)):
        assert not any(pruner.should_prune(str(number), step, sign * level) for step in range(1, 5))
        pruner.forget(str(number), completed=True)
    assert pruner.should_prune("poor", 1, sign * 9)
    assert not any(pruner.should_prune("good", step, sign * 1) for step in range(1, 5))


def test_an_unreadable_report_fails_the_trial_and_not_the_chief(tmp_path):
    search = Driver(tmp_path, Bridge(ORACLES["random"]()))
    for fields in (
        {"declarations": [{"class_name": "Nope", "config": {"name": "n", "conditions": []}}]},
        {"reports": []},
    ):
        trial = search.ask("a/1")
        search.chief.finish({"worker": "a/1", "trial": trial.id, "attempt": 1, "outcome": "completed", **fields})
        search.think()
        assert trial.status == "failed"
    assert search.ask("a/1")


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
    run(tmp_path, Bridge(oracle(kind, stepped, max_trials=40, seed=1), sampler), stepped, 2, stop_after=8)
    search = run(tmp_path, Bridge(oracle(kind, stepped, max_trials=40, seed=1), sampler), stepped, 2, run="run-2")
    tried = sorted((point["dropout"], point["rate"]) for point in points(search))
    assert tried == list(itertools.product([0.1, 0.2, 0.3], [1e-5, 1e-4, 1e-3, 1e-2]))


@given(st.integers(-20, 20), st.integers(1, 30), st.integers(0, 40), st.integers(0, 4))
def test_a_stepped_float_has_the_values_of_decimal_arithmetic(start, stride, steps, places):
    low, step, high = (float(Decimal(number).scaleb(-places)) for number in (start, stride, start + stride * steps))
    hp = kt.engine.hyperparameters.Float("x", low, high, step=step)
    values = list(hp.values)
    assert (len(values), values[0], values[-1]) == (steps + 1, low, high)
    assert [hp.prob_to_value(hp.value_to_prob(value)) for value in values] == values
