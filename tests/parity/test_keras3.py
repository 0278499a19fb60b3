import importlib

import numpy as np
import pytest
import tensorflow as tf

from tests.support.steps import MODULES
from tfx_flock import Replicas


def test_two_workers_give_the_weights_and_metrics_of_one_process(step, monkeypatch):
    for folder, shards in {"one": [range(11)], "many": [range(3), (), range(3, 9), range(9, 11)]}.items():
        (step.root / folder).mkdir()
        for number, shard in enumerate(shards):
            with tf.io.TFRecordWriter(str(step.root / folder / str(number)), "ZLIB") as writer:
                for record in shard:
                    writer.write(str(record))
    step.train("keras3_cases", Replicas(workers=2), records=str(step.root))

    monkeypatch.syspath_prepend(MODULES)
    cases = importlib.import_module("keras3_cases")
    for name in cases.CASES:
        model, alone = cases.run_case(name, tf.distribute.get_strategy())
        results = [noted["result"] for noted in step.noted("case") if noted["case"] == name]
        assert len(results) == 2
        for result in results:
            assert result == pytest.approx(alone, rel=1e-4, abs=1e-5), name
    served = tf.saved_model.load(str(step.output("model") / "Format-Serving"))
    np.testing.assert_allclose(served.serve(cases.TOKENS), model(cases.TOKENS), atol=1e-5)

    assert [noted["loss"] for noted in step.noted("uneven")] == pytest.approx([2.5, 2.5])
    assert [noted["word"] in noted["message"] for noted in step.noted("refused")] == [True] * 2 * len(cases.REFUSED)
    for folder in ("one", "many"):
        first, second = (noted["seen"] for noted in step.noted("read") if noted["folder"] == folder)
        assert first
        assert second
        assert sorted(first + second) == list(range(11)), "each record reaches exactly one worker"
