"""What a draw of combinations does not reach: the rows that workers use, and code that is awkward to divide."""

import itertools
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
    "casting_before_its_own_sum",
    "clipping_before_its_own_sum",
    "statistics_of_each_worker",
    "ragged_rows_and_one_left_over",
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
    "gradients_divided_by_the_rows_at_hand": "the gradient of .* in one process",
    "vocabulary_of_each_worker": "the lookup table of the layer 'words'",
    "constant_of_each_worker": "their answers to the same rows, and the constants of the layer 'factor'",
    "parts_of_different_lengths": "cannot be told apart.*distribute_datasets_from_function",
}


def write_shards(step, bounds):
    write_examples(step.root / "examples", range(96))
    first = step.root / "examples/Split-train/data.gz"
    records = list(tf.data.TFRecordDataset(str(first), "GZIP").as_numpy_iterator())
    first.unlink()
    for start, stop in itertools.pairwise(bounds):
        with tf.io.TFRecordWriter(str(first.with_name(f"from-{start}.gz")), "GZIP") as writer:
            for record in records[start:stop]:
                writer.write(record)


def test_each_worker_reads_a_part_and_no_rows_are_sent(step, capfd):
    write_shards(step, range(0, 97, 24))
    step.train("own_rows", Replicas(workers=2))

    uses, output = step.result(), "".join(capfd.readouterr())
    assert uses == dict.fromkeys(uses, pytest.approx([1] * 96, abs=1e-4))
    for replica, name in itertools.product(("chief", "worker-0"), ("files", "shuffled", "seeded")):
        (log,) = step.root.glob(f".flock/**/logs/{replica}.log")
        parsed = re.findall(r"\d+", " ".join(re.findall(f"parsed {name} (.*)", log.read_text())))
        assert 40 <= len(set(parsed)) <= 48 + 30  # A few rows are read again for the checks.
    first, second = step.noted("draws")
    assert (first["split"], first["sample"]) == (second["split"], second["sample"])
    assert re.search(r"train on [\d,]+ examples a second, and wait for input \d+%", output)
    assert "the chief sends" not in output


def test_rows_that_depend_on_each_other_are_those_of_one_process(step):
    (stock := step.stock()).train("tangled_rows")
    step.train("tangled_rows", Replicas(workers=2))
    assert step.result() == stock.result()


@pytest.mark.parametrize("keras", KERASES)
def test_an_epoch_uses_each_row_once(step, keras):
    write_shards(step, [0, 70, 90, 96])
    step.train("row_counts", Replicas(workers=2), keras=keras)

    uses = step.result()
    assert len(uses) >= 10
    assert uses == dict.fromkeys(uses, pytest.approx([1] * 96, abs=1e-4))


@pytest.mark.parametrize(
    ("keras", "half"),
    [("keras", 0), ("tf_keras", 1), ("keras", 1), ("tf_keras", 0)],
    ids=["keras", "tf_keras", "keras-swapped", "tf_keras-swapped"],
)
def test_awkward_steps_give_one_process_s_result_or_are_refused(step, keras, half):
    awkward, inexact = AWKWARD[half::2], dict(list(INEXACT.items())[half::2])
    stock = step.stock()
    stock.train("awkward_training", keras=keras, cases=awkward)
    step.train("awkward_training", Replicas(workers=2), keras=keras, cases=[*inexact, *awkward], catch=True)

    found = step.result()
    assert {name: differences(found[name], wanted, 1e-3) for name, wanted in stock.result().items()} == {
        name: [] for name in awkward
    }
    assert {name: found[name] for name, reason in inexact.items() if not re.search(reason, str(found[name]))} == {}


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


def test_a_search_s_workers_hold_out_the_same_rows(step):
    step.tune("own_split", 2)
    assert len({str(each["held_out"]) for each in step.noted("split")}) == 1
    first_weights = [each["weights"] for each in step.noted("trial")]
    assert len(set(first_weights)) == len(first_weights) == 4
    step.execution = 2
    with pytest.raises(JobError, match="other data for 'validation_data' in this worker"):
        step.tune("own_split", 2, own_generator=True)
