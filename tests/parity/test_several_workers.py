"""What a draw of combinations does not reach: the rows that workers use, and code that is awkward to divide."""

import re

import pytest
import tensorflow as tf

from tests.e2e.test_pruning import RATES, statuses
from tests.parity.test_drawn_training import differences
from tests.support.steps import write_examples
from tfx_flock import JobError, Local, Replicas, Search

KERASES = ["keras", "tf_keras"]
AWKWARD = [
    "overflow_on_one_worker",
    "noise_that_does_not_matter",
    "penalty_that_starts_at_zero",
    "decorated_step_that_sums_its_own_gradients",
    "going_on_after_a_failed_step",
    "gradient_penalty",
    "numpy_in_an_eager_metric",
    "masked_sequences",
    "adversarial_rows",
    "metrics_that_do_not_add_up",
    "loss_read_inside_the_scope",
]
NO_SUM = "is neither a mean nor a sum"
INEXACT = {
    "root_of_a_mean": f"the differentiated loss.*{NO_SUM}",
    "negatives_from_the_batch": f"the differentiated loss.*{NO_SUM}",
    "small_sum_beside_a_mean": f"the differentiated loss.*{NO_SUM}",
    "logged_maximum": f"the logged value 'largest'.*{NO_SUM}",
    "contrastive_keras_loss": "the rows given to the loss.*depend on each other",
    "weight_set_from_rows": "centre.* from its worker's rows alone",
}


@pytest.mark.parametrize("keras", KERASES)
def test_an_epoch_uses_each_row_once(step, keras):
    write_examples(step.root / "examples", range(96))
    records = list(tf.data.TFRecordDataset(str(step.root / "examples/Split-train/data.gz"), "GZIP").as_numpy_iterator())
    for name, shard in {"data.gz": records[:70], "more.gz": records[70:90], "rest.gz": records[90:]}.items():
        with tf.io.TFRecordWriter(str(step.root / "examples/Split-train" / name), "GZIP") as writer:
            for record in shard:
                writer.write(record)
    step.train("row_counts", Replicas(workers=2), keras=keras)

    uses = step.result()
    assert len(uses) >= 10
    assert uses == dict.fromkeys(uses, pytest.approx([1] * 96, abs=1e-4))


@pytest.mark.parametrize("keras", KERASES)
def test_awkward_steps_give_one_process_s_result_or_are_refused(step, keras):
    stock = step.stock()
    stock.train("awkward_training", keras=keras, cases=AWKWARD)
    step.train("awkward_training", Replicas(workers=2), keras=keras, cases=[*INEXACT, *AWKWARD], catch=True)

    found = step.result()
    assert {name: differences(found[name], wanted, 1e-3) for name, wanted in stock.result().items()} == {
        name: [] for name in AWKWARD
    }
    assert {name: found[name] for name, reason in INEXACT.items() if not re.search(reason, str(found[name]))} == {}


def test_a_refusal_can_be_waived(step):
    step.backend = Local(env={"TFX_FLOCK_EXACT": "0"})
    step.train("awkward_training", Replicas(workers=2), keras="keras", cases=["root_of_a_mean"])
    first, second = step.result()["root_of_a_mean"]["own"]
    assert second < first


@pytest.mark.parametrize(
    ("keras", "case", "cause"),
    [
        ("keras", "damaged_data", "could not correctly convert string: oops"),
        ("tf_keras", "damaged_data", "could not correctly convert string: oops"),
        ("keras", "divided_by_hand", "dataset is not the chief's"),
    ],
)
def test_trouble_with_data_shows_its_cause(step, keras, case, cause):
    with pytest.raises(JobError, match=cause) as failure:
        step.train("awkward_training", Replicas(workers=2), keras=keras, cases=[case])
    assert "StopIteration" not in str(failure.value)


def test_a_group_is_pruned_inside_an_epoch_as_one(step):
    config = {"keras": "keras", "dropout": False}
    pruned = step.tune("long_epoch", 1, Search(pruner="asha", workers_per_trial=2), rates=RATES[:2], **config)
    assert statuses(step) == ["completed", "pruned"]
    assert len({noted["steps"] for noted in step.noted("fit")}) == 2
    step.execution = 2
    assert pruned == step.tune("long_epoch", 1, Search(workers_per_trial=2), rates=RATES[:1], **config)
