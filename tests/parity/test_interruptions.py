"""A run that is killed at drawn steps publishes, to the last bit, what a calm one does."""

import pytest

from tests.support import interruptions
from tests.support.interruptions import STEPS
from tfx_flock import Replicas

KERASES = ("keras", "tf_keras")
# `make chaos` draws every other pairing.
CASES = [
    *(("trainer", 1, style, KERASES[number % 2]) for number, style in enumerate(STEPS)),
    ("trainer", 1, "own_step", "tf_keras"),
    ("trainer", 2, "callbacks_with_state", "keras"),
    ("trainer", 2, "unseeded_order", "tf_keras"),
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
    assert found.get("is_true", True)
    longest_epoch = {"one_long_epoch": 30, "cached_in_a_file": 11}.get(style, 6)
    assert interruptions.steps_taken(step) <= steps + 2 * longest_epoch


def test_a_notice_to_one_of_two_workers_repeats_no_step(step):
    config = {"style": "one_long_epoch", "keras": "tf_keras"}
    wanted, steps = interruptions.calm(step, "trainer", 2, **config)
    found = interruptions.run(step, "trainer", 2, faults=[[5, "SIGTERM", "worker"]], **config)
    assert (interruptions.differences(found, wanted), interruptions.steps_taken(step)) == ({}, steps)


def test_variables_that_are_sharded_over_parameter_servers_resume(step):
    (stock := step.stock()).train("sharded")
    step.train("sharded", Replicas(workers=2, parameter_servers=1))
    assert step.result() == pytest.approx(stock.result(), abs=1e-5)
    assert [noted["epoch"] for noted in step.noted("epoch")].count(1) == 1
