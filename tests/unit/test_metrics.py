import json
import os
import re

import pytest
import tensorflow as tf
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from tfx_flock import DataError, cli, training


@pytest.fixture
def logs(tmp_path):
    for run, values in {"train": [0.25, 0.5, 0.75], "validation": [0.125, 0.375]}.items():
        writer = tf.summary.create_file_writer(str(tmp_path / run))
        with writer.as_default():
            for step, value in enumerate(values):
                tf.summary.histogram("weights", [1.0], step)
                tf.summary.text("note", "1", step)
                tf.summary.scalar("epoch_accuracy", value, step)
        writer.close()
    legacy = EventFileWriter(str(tmp_path))
    legacy.add_event(event_pb2.Event(step=7, summary={"value": [{"tag": "old loss", "simple_value": 2.0}]}))
    legacy.close()
    (tmp_path / "train/plugins/profile").mkdir(parents=True)
    for stray in ("train/plugins/profile/local.trace", "train/events.out.tfevents.0.garbage", "notes.txt"):
        (tmp_path / stray).write_text("not a record, and long enough to have a header")
    return tmp_path


def values(series):
    return {name: [point.value for point in points] for name, points in series.items()}


def test_tensor_and_legacy_scalars_are_read_and_the_rest_is_skipped(logs):
    assert values(training.read_metrics(logs)) == {
        "old loss": [2.0],
        "train/epoch_accuracy": [0.25, 0.5, 0.75],
        "validation/epoch_accuracy": [0.125, 0.375],
    }


def test_a_cut_off_file_gives_what_it_has(logs):
    (file,) = (logs / "train").glob("*.v2")
    os.truncate(file, file.stat().st_size - 9)
    assert values(training.read_metrics(logs, ["accuracy"])) == {"accuracy": [0.25, 0.5]}


def test_a_missing_or_ambiguous_metric_is_answered_with_the_names(logs):
    with pytest.raises(DataError, match=r"no metric 'auc'\. It has: old loss, train/epoch_accuracy, validation/"):
        training.read_metrics(logs, ["auc"])
    with pytest.raises(DataError, match="could be any of"):
        training.read_metrics(logs, ["epoch_accuracy"])


def test_the_command_prints_for_katib_and_for_scripts(logs, capsys):
    assert cli.main(["metrics", str(logs), "val_accuracy", "old loss", "--katib"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [re.fullmatch(r"([\w|-]+)=([\d.]+)", line).groups() for line in lines] == [
        ("val_accuracy", "0.375"),
        ("old_loss", "2"),
    ]
    assert cli.main(["metrics", str(logs), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["old loss"][0]["step"] == 7
