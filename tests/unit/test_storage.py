"""One contract for a disk and for TensorFlow's gfile, which is how TFX reaches a bucket."""

import gzip
import os
import secrets

import pytest
import tensorflow as tf

from tfx_flock.inputs import tfrecords
from tfx_flock.storage import location
from tfx_flock.storage.location import Location, StorageError


@pytest.fixture(params=["disk", "gfile"])
def place(request, tmp_path):
    return Location.of(tmp_path if request.param == "disk" else f"ram://{secrets.token_hex(4)}")


def test_objects_are_written_listed_read_and_deleted(place):
    assert place.names() == []
    with pytest.raises(FileNotFoundError):
        (place / "absent").read()
    for name in ("b", "a/deep"):
        (place / name).write(name.encode())
    assert (place.names(), (place / "a/deep").read(), (place / "b").size()) == (["a", "b"], b"a/deep", 1)
    assert list(place.files()) == [place / "a/deep", place / "b"]
    place.clear()
    (place / "b").delete()
    assert not (place / "a").names()
    assert "b" not in place.names()


def test_records_are_streamed(place, tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "plain")) as writer:
        writer.write(b"one")
    (place / "data.gz").write(gzip.compress((tmp_path / "plain").read_bytes()))
    assert tfrecords.inspect(place / "data.gz", 100) == tfrecords.Finding("GZIP", 1, is_whole=True)


def test_a_private_file_is_its_owners_alone(tmp_path):
    (Location.of(tmp_path) / "token").write(b"", private=True)
    assert os.stat(tmp_path / "token").st_mode & 0o077 == 0


def test_a_store_that_keeps_failing_is_named(monkeypatch):
    calls = []

    def fail(_fileio):
        calls.append(1)
        raise ConnectionError("503")

    monkeypatch.setattr(location, "_FIRST_DELAY", 0)
    with pytest.raises(StorageError, match="Could not read ram://a: ConnectionError: 503"):
        Location("ram://a")._remote("read", fail)
    assert len(calls) == 9
