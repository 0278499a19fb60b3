"""The parts of recovery that need no process."""

import collections
import datetime
import json
import math
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.searches import Clock
from tfx_flock.compat import table
from tfx_flock.frameworks.keras import values, variables, version_1
from tfx_flock.frameworks.tensorflow import contents, datasets, tracing
from tfx_flock.processes.activity import Sample
from tfx_flock.recovery import archive, policy
from tfx_flock.recovery.checkpoint import Checkpoint
from tfx_flock.recovery.policy import After, SavePoint, SavePolicy
from tfx_flock.recovery.states import FitState
from tfx_flock.runtime.stalls import Idleness
from tfx_flock.storage.location import Location

DATA = Path(__file__).parent.parent / "data"


@pytest.mark.parametrize(("cost", "saves"), [(0.1, 119), (3, 23)])
def test_saves_come_every_interval_and_take_no_more_than_their_share(cost, saves):
    clock = Clock()
    began, paced, spent = clock.now, SavePolicy(30, 0, 0, clock), []
    while clock.now < began + 3600:
        clock.now += 0.1
        if paced.should_save(SavePoint(After.STEP), is_uploading=False):
            with paced.saving():
                clock.now += cost
            spent.append(cost)
    assert len(spent) == pytest.approx(saves, abs=1)
    assert sum(spent) <= 0.021 * 3600


def test_short_epochs_are_saved_only_as_far_as_a_hundredth_of_the_time_allows():
    clock = Clock()
    began, paced, spent = clock.now, SavePolicy(30, 1, 1, clock), 0
    while clock.now < began + 1000:
        clock.now += 0.2
        if paced.should_save(SavePoint(After.EPOCH), is_uploading=False):
            with paced.saving():
                clock.now += 0.1
            spent += 0.1
    assert spent == pytest.approx(11, abs=0.2)


@pytest.mark.parametrize(
    ("settings", "point", "is_uploading", "saves"),
    [
        ((30, 2, 1), SavePoint(After.EPOCH, 2), False, True),
        ((30, 2, 1), SavePoint(After.EPOCH, 3), False, False),
        ((30, 2, 1), SavePoint(After.EPOCH, 2), True, False),
        ((30, 0, 1), SavePoint(After.EPOCH, 2), False, False),
        ((30, 0, 1), SavePoint(After.SAVE_CALL), False, True),
        ((30, 0, 1), SavePoint(After.LAST_EPOCH), True, True),
        ((30, 0, 0), SavePoint(After.LAST_EPOCH, seconds=0.1), False, False),
        ((30, 0, 0), SavePoint(After.LAST_EPOCH, seconds=5), False, True),
        ((0, 1, 0), SavePoint(After.EPOCH, 1), False, True),
    ],
)
def test_the_saves_that_are_not_due(settings, point, is_uploading, saves):
    assert SavePolicy(*settings, Clock()).should_save(point, is_uploading) == saves


def test_a_replay_can_only_end_in_training():
    assert [state for state in FitState if FitState.REPLAYING.can_become(state)] == [FitState.TRAINING]
    assert [state for state in FitState if state.can_become(FitState.REPLAYING)] == [FitState.STARTING]


@pytest.mark.parametrize(("seconds", "stride"), [(0.001, 256), (0.01, 100), (5, 1)])
def test_workers_vote_about_once_a_second(seconds, stride):
    found = 1
    for _ in range(12):
        found = policy.steps_until_vote(found, found * seconds)
    assert found == pytest.approx(stride, abs=1)


@pytest.mark.parametrize(
    ("each_second", "is_idle"),
    [
        ({"cpu_seconds": 0.01, "moved_bytes": 500}, True),
        ({"cpu_seconds": 0.2}, False),
        ({"beats": 1}, False),
        ({"moved_bytes": 10**5}, False),
        ({"memory_bytes": 10**6}, False),
        ({"log_bytes": 1}, False),
    ],
)
def test_what_counts_as_work(each_second, is_idle):
    clock = Clock()
    idleness = Idleness(10, clock)
    for seconds in range(10, 110, 10):
        clock.now += 10
        idleness.add(Sample(**{name: rate * seconds for name, rate in each_second.items()}))
    assert idleness.seconds == (100 if is_idle else 0)


@pytest.mark.parametrize(
    "value",
    [
        {1: (math.inf, None), "b": [{True}, 2**70, "list"]},
        collections.deque([np.float32(0.1), np.float64(0.1), np.int8(3), np.str_("a")], 5),
        [np.arange(4000.0).reshape(40, 100).T, np.zeros((0, 2), "int16"), np.array(2.0)],
        np.ones(2, tf.bfloat16.as_numpy_dtype),
        tf.constant([1.5]),
        [collections.Counter("aab"), collections.defaultdict(list, a=[b"1"]), Path("a"), datetime.timedelta(1, 2, 3)],
    ],
    ids=type,
)
def test_plain_values_keep_their_types(value):
    blobs = []
    encoded = json.dumps(values.encode(value, lambda data: blobs.append(bytes(data)) or str(len(blobs) - 1)))
    assert repr(values.decode(json.loads(encoded), lambda name: blobs[int(name)])) == repr(value)


@pytest.mark.parametrize("value", [object(), [collections.ChainMap()], np.array([None]), tf.constant("a")], ids=type)
def test_other_values_are_refused(value):
    with pytest.raises(values.NotPlain):
        values.encode(value, bytes)


def test_a_seeded_op_is_continued_where_tensorflow_s_own_would_be(patches):
    patches.install(table.CHECKPOINTS)

    def make():
        def train_function(rows):
            drawn = tf.random.uniform([rows]), tf.random.normal([rows]), tf.random.truncated_normal([rows])
            return tf.concat([*drawn, tf.cast(tf.random.uniform([rows], 2, 99, tf.int32), tf.float32)], 0)

        return tf.function(train_function, input_signature=[tf.TensorSpec([], tf.int32)], autograph=False)

    def draws(step, sizes):
        return [step(size).numpy().tolist() for size in sizes]

    tf.random.set_seed(-5)
    try:
        stock, calm, resumed = make(), make(), make()
        wanted = draws(stock, [3, 7, 1, 4])
        for step, is_resuming in ((calm, False), (resumed, True)):
            with tracing.watching(step, tf.distribute.get_strategy(), is_resuming):
                assert draws(step, [3]) == wanted[:1]
        assert draws(calm, [7]) == wanted[1:2]
        for saved, fresh in zip(*(tracing.state_of(step).counters for step in (calm, resumed)), strict=True):
            fresh.assign(saved)
        assert draws(resumed, [1, 4]) == wanted[2:]
        tf.random.set_seed(-5)
        assert draws(resumed, [5]) == draws(stock, [5])
    finally:
        tf.random.set_seed(None)


def test_data_is_known_by_its_rows_in_any_order():
    rows = np.random.RandomState(0).rand(9, 2)
    arrays = [contents.ContentDigest({"x": each}).text for each in (rows, rows[::-1], rows + 1, rows[:, ::-1])]
    assert (arrays[0], len(set(arrays))) == (arrays[1], 3)


def test_a_file_is_known_by_what_it_holds(tmp_path):
    def digest(text):
        (tmp_path / "rows").write_text(text)
        return contents.ContentDigest(tf.data.TextLineDataset([str(tmp_path / "rows")]).batch(2)).text

    assert digest("a") == digest("a") != digest("b")


def test_only_data_whose_passes_depend_on_each_other_is_read_again():
    rows = tf.data.Dataset.range(9)
    assert not datasets.remembers(rows.shuffle(9, seed=1).map(lambda x: x + 1).batch(2).prefetch(1), True)
    assert not datasets.remembers(rows.shuffle(9).repeat().batch(2), True)
    assert datasets.remembers(rows.shuffle(9, seed=1).repeat(2).batch(2), True)
    assert datasets.remembers(rows.map(lambda x: tf.random.uniform([], seed=1)), True)
    assert datasets.remembers(iter([]), True)


def one_weight():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1.0, momentum=0.5), "mae")
    return model


def test_a_version_1_trial_checkpoint_is_resumed(tmp_path):
    """It is of `one_weight` after two epochs."""
    archive.fetch(Location.of(DATA / "trial-checkpoint-v1.zip"), tmp_path)
    said = []

    def resume(fit):
        earlier = version_1.restore(fit, tmp_path / "tfx-flock-epochs/fit-0", said.append)
        version_1.prepend(earlier, history := fit.run())
        return history

    data = {"x": np.ones((1, 1)), "y": np.full((1, 1), 100.0), "epochs": 4, "verbose": 0}
    with table.Patches(said.append).applied(table.KERAS, resume):
        found = one_weight().fit(**data)
    assert (found.history, found.params["epochs"]) == (one_weight().fit(**data).history, 4)
    assert "resumes from a version 1 checkpoint" in said[0]


@pytest.mark.parametrize("version", [2, 3])
def test_a_released_checkpoint_opens_whole_and_a_damaged_one_does_not(version):
    """It is of `one_weight` after two epochs."""
    name, model = f"checkpoint-v{version}.zip", one_weight()
    checkpoint = Checkpoint(name, lambda _, target: shutil.copyfile(DATA / name, target))
    assert (checkpoint.record.version, [epoch.logs["loss"] for epoch in checkpoint.record.fit.epochs]) == (
        version,
        [100, 99],
    )
    found = variables.VariableIndex().add({"model": model}).variables
    ((path, kernel),) = (item for item in found.items() if item[1].given is model.weights[0])
    kernel.write(checkpoint.open(checkpoint.record.variables[path].blobs[0]))
    assert model.get_weights()[0].item() == 2.5

    damaged = (DATA / name).read_bytes().replace(np.float32(2.5).tobytes(), b"oops")
    with pytest.raises(zipfile.BadZipFile):
        Checkpoint(name, lambda _, target: target.write_bytes(damaged))
