"""What every store does. A suite that imports this gives it the fixture `place`, an empty Location."""

import gzip
import json
import random
import shutil
import types
from pathlib import Path

import pytest
import tensorflow as tf

from tests.support.steps import MODULES
from tfx_flock import cli, load_best_model, load_curves, load_search, training
from tfx_flock.inputs import tfrecords
from tfx_flock.runtime import logs
from tfx_flock.storage import notes
from tfx_flock.storage.run import State
from tfx_flock.storage.signals import Signal

DATA = Path(__file__).parent.parent / "data"


def copy_to(place, folder):
    for file in filter(Path.is_file, folder.rglob("*")):
        (place / str(file.relative_to(folder))).upload(file)
    return place


class StoreContract:
    def test_objects_are_written_listed_read_and_deleted(self, place):
        for name in ("b", "a/deep", "ab"):
            (place / name).write(name.encode())
        assert (place.names(), (place / "a/deep").read(), (place / "b").size()) == (["a", "ab", "b"], b"a/deep", 1)
        assert list(place.files()) == [place / "a/deep", place / "ab", place / "b"]
        assert [(place / name).is_directory() for name in ("a", "b", "c")] == [True, False, False]
        place.clear(keep=["ab"])
        (place / "b").delete()
        assert list(place.files()) == [place / "ab"]

    def test_what_is_not_there_is_not_found(self, place, tmp_path):
        absent = place / "absent"
        assert (absent.names(), absent.walk()) == ([], [])
        for call in (absent.read, absent.size, lambda: absent.tail(1), lambda: absent.download(tmp_path / "copy")):
            with pytest.raises(FileNotFoundError):
                call()

    def test_an_object_is_replaced_whole_and_may_be_empty(self, place):
        for data in (b"a long first version", b"short", b""):
            (place / "file").write(data)
            with (place / "file").open() as stream:
                assert ((place / "file").read(), stream.read(), (place / "file").tail(3)) == (data, data, data[-3:])

    @pytest.mark.parametrize("name", ["a b+c", "50%25?x=1#y", "größe[1]*", "a=b&c;d"])
    def test_a_name_is_only_text(self, place, name):
        (place / name / name).write(b"1")
        assert (place.names(), (place / name).names(), (place / name / name).read()) == ([name], [name], b"1")

    def test_a_large_file_goes_there_and_back(self, place, tmp_path):
        data = random.Random(1).randbytes(20 * 2**20 + 1)
        (source := tmp_path / "source").write_bytes(data)
        (place / "large").take(source)
        (place / "large").download(tmp_path / "copy")
        with (place / "large").open() as stream:
            assert [(tmp_path / "copy").read_bytes() == data, stream.read() == data] == [True, True]
        assert not source.exists()

    def test_records_are_streamed(self, place, tmp_path):
        with tf.io.TFRecordWriter(str(tmp_path / "plain")) as writer:
            writer.write(b"one")
        (place / "data.gz").write(gzip.compress((tmp_path / "plain").read_bytes()))
        assert tfrecords.inspect(place / "data.gz", 100) == tfrecords.Finding("GZIP", 1, is_whole=True)

    @pytest.fixture
    def says(self, capsys):
        def run(*words):
            assert cli.main(list(map(str, words))) == 0, capsys.readouterr().err
            return capsys.readouterr().out

        return run

    def test_every_command_that_reads_says_what_it_says_of_a_folder(self, place, tmp_path, says):
        folder = Path(shutil.copytree(DATA / "state-v1", tmp_path / "state"))
        (log := next(folder.glob("runs/*")) / "logs/worker-0.log").parent.mkdir(exist_ok=True)
        log.write_text(f"early\n{logs.trial_mark('0', 1)}\nhello\n{logs.END_MARK}\n" + "late\n" * 20_000)
        state = copy_to(place / "state", folder)
        options = ([], ["--trial", "0"], ["--follow"], ["--tail", "5"], ["--json"])
        for command, *rest in (
            ["status"],
            ["status", "--json"],
            ["stop"],
            ["cancel"],
            *(["logs", *each] for each in options),
        ):
            assert says(command, state, *rest).replace(state.uri, "") == says(command, folder, *rest).replace(
                str(folder), ""
            )
        assert "hello" in says("logs", state, "--trial", "0")
        says("report", state, "--output", place / "report.html")
        assert b"<title>Search report" in (place / "report.html").read()

    def test_a_running_step_is_followed_stopped_and_cancelled(self, place, says, monkeypatch):
        run = State(copy_to(place / "state", DATA / "state-v1")).new_run("ab")
        run.submitted.write(notes.Submitted("tuner", "Tuner", {"backend": "local"}, "elsewhere", 1))
        for name in ("_EXECUTOR_SECONDS", "_PUBLISHING_SECONDS"):
            monkeypatch.setattr(f"tfx_flock.cli.steps.{name}", 0)
        says("stop", run.state)
        run.log("chief").write(b"one\n")

        def go_on(_seconds):
            run.log("chief").write(b"one\ntwo\n")
            run.signal(Signal.FINISHED)

        with monkeypatch.context() as patch:
            patch.setattr("tfx_flock.cli.logs.time", types.SimpleNamespace(sleep=go_on))
            assert says("logs", run.state, "--follow") == "==> chief <==\none\ntwo\n"
        (later := run.state.new_run("ab")).submitted.write(run.submitted.read())
        assert json.loads(says("cancel", run.state, "--json")) == {"cancelled": [str(run.state)]}
        assert (Signal.WRAP_UP in run.signals(), later.closed.read().outcome) == (True, "cancelled")

    def test_every_reader_gives_what_it_gives_of_a_folder(self, place, tmp_path, says, monkeypatch):
        for name in ("state-v1", "results-v1"):
            copy = copy_to(place / name, DATA / name)
            for load in (load_search, load_curves):
                assert load(copy.uri).equals(load(DATA / name))
        monkeypatch.syspath_prepend(MODULES)
        import kept_models

        line = kept_models.Line({"keras": "keras"})
        losses = {kept_models.loss_of(load_best_model(uri, line)) for uri in (copy.uri, DATA / "results-v1")}
        assert len(losses) == 1
        with tf.summary.create_file_writer(str(tmp_path / "events/train")).as_default(3):
            tf.summary.scalar("loss", 0.5)
            tf.summary.flush()
        events = copy_to(place / "events", tmp_path / "events")
        assert training.read_metrics(events.uri) == training.read_metrics(str(tmp_path / "events")) != {}
        assert says("metrics", events) == says("metrics", tmp_path / "events")
        with tf.io.TFRecordWriter(str(tmp_path / "records")) as writer:
            writer.write(b"one")
        (place / "records").upload(tmp_path / "records")
        assert "1 of 1 files" in says("check-data", place / "records")
