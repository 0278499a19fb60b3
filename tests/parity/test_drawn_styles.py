"""With one worker and no fault, drawn styles give the stock component's weights and history exactly, or its error."""

import json

import pytest

from tests.support import drawing
from tfx_flock import Replicas, Search

DRAWS = drawing.count(10)


def outcomes(steps, component, **config):
    """With every feature on that reaches into a fit."""
    if component == "trainer":
        steps.train("drawn_styles", Replicas(checkpoint_interval=0), **config)
        return steps.result()
    search = Search(checkpoint_interval=0, keep_best=1, pruner="drawn_styles:never_prunes")
    steps.tune("drawn_styles", 1, search, **config)
    return [noted["result"] for noted in steps.noted("outcome")]


@pytest.mark.timeout(120 + 40 * DRAWS)
@pytest.mark.parametrize("keras", ["keras", "tf_keras"])
@pytest.mark.parametrize("component", ["trainer", "tuner"])
def test_one_worker_gives_the_stock_result(step, component, keras, capfd):
    cases = drawing.draw("drawn_styles", f"{component} {keras}", DRAWS)
    wanted, found = (outcomes(steps, component, keras=keras, cases=cases) for steps in (step.stock(), step))

    assert sum("histories" in each for each in wanted) >= 0.3 * DRAWS
    pairs = zip(cases, found, wanted, strict=True)
    assert [(case, ours, stock) for case, ours, stock in pairs if json.dumps(ours) != json.dumps(stock)] == []
    assert "goes without" not in capfd.readouterr().err, "a hook of ours has failed"
