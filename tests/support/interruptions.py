"""Runs a style of tests/modules/interrupted.py with faults, and beside the same run without."""

import random

import numpy as np

from tests.support.steps import Steps
from tfx_flock import Replicas, Search

STEPS = {
    "one_long_epoch": 30,
    "callbacks_with_state": 30,
    "data_of_unknown_length": 30,
    "python_data": 30,
    "own_step": 30,
    "scaled_and_averaged": 30,
    "phases_and_models": 36,
    "folds_that_are_skipped_once_done": 30,
    "fit_again_and_again": 30,
    "loop_around_fit": 30,
    "two_custom_loops": 30,
    "configurations_that_are_skipped_once_done": 36,
    "cached_in_a_file": 33,
    "callbacks_that_steer_the_step": 30,
    "search_and_then_fit": 36,
    "unseeded_order": 30,
    "unseeded_constants": 30,
}
"""The least that each style takes."""


def draw_faults(seed, style, workers):
    """One with notice and one without, in either order."""
    draw = random.Random(seed)
    signals = ["SIGTERM", "SIGKILL"]
    victims = [name + whole for name in ("chief", "worker")[:workers] for whole in ("", "'s replica")]
    steps = draw.sample(range(1, STEPS[style] + 1), 2)
    return [[step, name, draw.choice(victims)] for step, name in zip(steps, signals, strict=True)]


def run(steps, component, workers, **config):
    if component == "trainer":
        steps.train("interrupted", Replicas(workers=workers), **config)
        return steps.result()
    search = Search(workers_per_trial=workers, checkpoint_interval=0)
    (row,) = steps.tune("interrupted", 1, search, **config)
    result = steps.noted("result")[-1]
    return {"score": row["score"], **{name: value for name, value in result.items() if name not in ("pid", "time")}}


def calm(steps, component, workers, **config):
    """Stock TFX's result, where it has one. Several workers draw other random numbers than one."""
    twin = steps.stock() if workers == 1 else Steps(steps.root / "calm")
    return run(twin, component, workers, **config), steps_taken(twin)


def steps_taken(steps):
    return (steps.notes / "steps-of-chief").stat().st_size


def differences(found, wanted):
    """To the last bit."""
    names = sorted({*found, *wanted})
    return {
        name: (found.get(name), wanted.get(name)) for name in names if not _is_same(found.get(name), wanted.get(name))
    }


def _is_same(found, wanted):
    return found is not None and wanted is not None and np.array_equal(found, wanted)
