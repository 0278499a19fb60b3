"""A run that is killed at drawn steps publishes, to the last bit, what a calm one does."""

import pytest

from tests.support import interruptions
from tests.support.interruptions import STEPS

KERASES = ("keras", "tf_keras")
# `make chaos` draws every other pairing.
CASES = [
    *(("trainer", 1, style, KERASES[number % 2]) for number, style in enumerate(STEPS)),
    ("trainer", 1, "own_step", "tf_keras"),
    ("trainer", 2, "callbacks_with_state", "keras"),
    ("trainer", 2, "two_custom_loops", "keras"),
    ("tuner", 1, "phases_and_models", "keras"),
    ("tuner", 2, "data_of_unknown_length", "tf_keras"),
]


@pytest.mark.parametrize(("component", "workers", "style", "keras"), CASES)
def test_the_calm_result(step, component, workers, style, keras):
    faults = interruptions.draw_faults(f"{component} {workers} {style} {keras}", style, workers)
    wanted, steps = interruptions.calm(step, component, workers, style=style, keras=keras)
    found = interruptions.run(step, component, workers, style=style, keras=keras, faults=faults)

    assert interruptions.differences(found, wanted) == {}
    assert len(step.noted("process")) > workers, "no fault struck"
    longest_epoch = 30 if style == "one_long_epoch" else 6
    assert interruptions.steps_taken(step) <= steps + 2 * longest_epoch


def test_a_notice_to_one_of_two_workers_repeats_no_step(step):
    config = {"style": "one_long_epoch", "keras": "tf_keras"}
    wanted, steps = interruptions.calm(step, "trainer", 2, **config)
    found = interruptions.run(step, "trainer", 2, faults=[[5, "SIGTERM", "worker"]], **config)
    assert (interruptions.differences(found, wanted), interruptions.steps_taken(step)) == ({}, steps)
