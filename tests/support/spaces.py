"""Search spaces as functions that declare them and return a loss, and keras-tuner's own search over them.

As a script, it runs the searches in `BASELINES`, in a process that has none of our changes to keras-tuner.
"""

import functools
import json
import math
import subprocess
import sys
import tempfile

import keras_tuner as kt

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


def oracle(kind, function, declared=True, **options):
    hp = kt.HyperParameters()
    if declared:
        function(hp)
    return kind(**{"objective": LOSS, "hyperparameters": hp, **options})


BASELINES = {
    "random": (kt.oracles.RandomSearchOracle, wide, {"max_trials": 8, "seed": 5}),
    "late random": (kt.oracles.RandomSearchOracle, wide, {"declared": False, "max_trials": 9, "seed": 2}),
    "grid": (kt.oracles.GridSearchOracle, conditional, {}),
    "late grid": (kt.oracles.GridSearchOracle, conditional, {"declared": False}),
    "growing grid": (kt.oracles.GridSearchOracle, growing, {"declared": False}),
    "hyperband": (kt.oracles.HyperbandOracle, wide, {"max_epochs": 4, "factor": 2, "seed": 5}),
    "bayesian": (kt.oracles.BayesianOptimizationOracle, wide, {"max_trials": 6, "num_initial_points": 4, "seed": 5}),
}


def baseline(name):
    """A fresh oracle, and the function that it searches."""
    kind, function, options = BASELINES[name]
    return oracle(kind, function, **options), function


@functools.cache
def stock_points():
    """For each baseline, the points that keras-tuner's serial loop tries."""
    done = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def _search_serially(stock, function):
    class Serial(kt.Tuner):
        def run_trial(self, trial):
            return function(trial.hyperparameters)

    stock.verbose = 0
    with tempfile.TemporaryDirectory() as folder:
        Serial(stock, directory=folder).search()
    assert "tfx_flock" not in sys.modules
    return [trial.hyperparameters.values for trial in stock.trials.values()]


if __name__ == "__main__":
    print(json.dumps({name: _search_serially(*baseline(name)) for name in BASELINES}))
