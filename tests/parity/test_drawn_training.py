"""Drawn combinations of Keras features give on several workers what the stock Trainer gives in one process."""

import numpy as np
import pytest

from tests.support import drawing
from tfx_flock import Replicas

DRAWS = drawing.count(4)
TOLERANCES = {"float32": 2e-4, "mixed_float16": 5e-3, "mixed_bfloat16": 3e-2}


def differences(found, wanted, tolerance):
    if isinstance(found, str):
        return [found[-600:]]
    return [
        f"{name}: {found.get(name)}, not {values}"
        for name, values in wanted.items()
        if np.shape(found.get(name)) != np.shape(values)
        or not np.allclose(found[name], values, tolerance, tolerance, equal_nan=True)
    ]


@pytest.mark.timeout(120 + 60 * DRAWS)
@pytest.mark.parametrize(("keras", "workers"), [("keras", 3), ("tf_keras", 2)])
def test_several_workers_give_one_process_s_result(step, keras, workers):
    cases = drawing.draw("drawn_training", keras, DRAWS)
    stock = step.stock()
    stock.train("drawn_training", keras=keras, cases=cases)
    # Keras itself refuses some, such as a metric of a whole batch with a weight for each row.
    possible = [(case, wanted) for case, wanted in zip(cases, stock.result(), strict=True) if isinstance(wanted, dict)]
    assert len(possible) > 0.6 * DRAWS

    step.train("drawn_training", Replicas(workers=workers), keras=keras, cases=[case for case, _ in possible])
    faults = [
        "\n  ".join([str(case), *found])
        for (case, wanted), result in zip(possible, step.result(), strict=True)
        if (found := differences(result, wanted, TOLERANCES[case["precision"]]))
    ]
    assert not faults, "\n".join(faults)
