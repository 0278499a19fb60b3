import gzip
import io
import os
import tarfile

import pyarrow
import pyarrow.parquet
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tfx_flock import DataError, cli, training
from tfx_flock.inputs import checks, tfrecords
from tfx_flock.storage.location import Location

RECORDS = [b"record %d" % number * 9 for number in range(50)]


def write(file, compression="", rows=RECORDS):
    with tf.io.TFRecordWriter(str(file), compression) as writer:
        for row in rows:
            writer.write(row)
    return file


def problems(folder, **options):
    checked = checks.check(list(Location.of(folder).files()), **options)
    return checked.problems + checked.misnamed


def tar():
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as packed:
        packed.addfile(tarfile.TarInfo("data.tfrecord"))
    return archive.getvalue()


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("a.gz", lambda file: write(file), "is uncompressed, but its name makes TFX read it as GZIP. Compress"),
        ("a.gz", lambda file: write(file, "ZLIB"), "is ZLIB, but"),
        (
            "a.tfrecord",
            lambda file: write(file, "GZIP"),
            "is GZIP, but its name makes TFX read it as uncompressed. Add .gz",
        ),
        ("a.gz", lambda file: write(file, "GZIP", []), "is empty"),
        ("a", lambda file: file.touch(), "is empty"),
        ("a.gz", lambda file: os.truncate(write(file, "GZIP"), 150), "(GZIP) is cut short"),
        ("a.zz", lambda file: os.truncate(write(file, "ZLIB"), 150), "(ZLIB) is cut short"),
        ("a", lambda file: os.truncate(write(file), 100), "is cut short after 1 records"),
        ("a", lambda file: os.truncate(write(file), 5), "is cut short after 0 records"),
        ("a", lambda file: file.write_bytes(write(file).read_bytes().replace(b"d 7", b"D 7")), "corrupt after 7"),
        ("a.gz", lambda file: file.write_bytes(tar()), "it is a tar archive inside GZIP. Unpack"),
        (
            "a.gz",
            lambda file: file.write_bytes(gzip.compress(write(file, "GZIP").read_bytes())),
            "GZIP file inside GZIP",
        ),
        ("a.gz", lambda file: file.write_text("\ufeff\n<!DOCTYPE html><p>Sign in"), "it is an HTML page"),
        ("a.gz", lambda file: file.write_text("x,y\n1,2\n"), "it is text"),
    ],
)
def test_a_bad_file_is_named_with_what_it_is(tmp_path, name, make, words):
    make(tmp_path / name)
    (problem,) = problems(tmp_path)
    assert problem.startswith(str(tmp_path / name))
    assert words in problem


def test_valid_data_passes(tmp_path):
    for folder in ("shards", "parquet"):
        (tmp_path / folder).mkdir()
    write(tmp_path / "shards/1.gz", "GZIP", [])
    (tmp_path / "shards/2.gz").touch()
    (tmp_path / "shards/3.gz").write_bytes(write(tmp_path / "shards/4.gz", "GZIP").read_bytes() * 2)
    write(tmp_path / "shards/5.gz", "GZIP", [b"x" * 3 * checks.SAMPLED_BYTES])
    pyarrow.parquet.write_table(pyarrow.table({"x": [1]}), tmp_path / "parquet/data.parquet")
    assert (
        problems(tmp_path / "shards")
        == problems(tmp_path / "shards", full=True)
        == problems(tmp_path / "parquet")
        == []
    )


@given(
    sizes=st.lists(st.one_of(st.integers(0, 300), st.sampled_from([0x8B1F, 0x9C78, 0x0178])), max_size=4),
    compression=st.sampled_from(["", "GZIP", "ZLIB"]),
)
def test_whatever_tensorflow_writes_is_read_back(tmp_path_factory, sizes, compression):
    """The odd sizes make a record's length look like a compressed file's magic number."""
    rows = [bytes(size) for size in sizes]
    file = Location.of(write(tmp_path_factory.mktemp("records") / "file", compression, rows))
    assert tfrecords.inspect(file, None) == tfrecords.Finding(compression or "uncompressed", len(rows), is_whole=True)


def test_the_cost_is_bounded_and_a_full_scan_finds_the_rest(tmp_path, capsys):
    for number in range(100):
        write(tmp_path / f"{number:03d}")
    big = write(tmp_path / "099", rows=[bytes(1000)] * 3000)
    os.truncate(big, big.stat().st_size - 1)

    assert cli.main(["check-data", str(tmp_path)]) == 0
    assert "read 32 of 100 files, at least 2582 records" in capsys.readouterr().out
    assert cli.main(["check-data", "--full", str(tmp_path / "09*")]) == 1
    assert "099 (uncompressed) is cut short after 2999 records" in capsys.readouterr().out
    assert cli.main(["check-data", str(tmp_path / "nothing")]) == 1


def test_mixed_compression_is_refused(tmp_path):
    write(tmp_path / "a"), write(tmp_path / "b.gz", "GZIP")
    assert "write all the shards the same way" in problems(tmp_path)[0]
    with pytest.raises(DataError, match="same way"):
        training.dataset(str(tmp_path / "*"), 2)


def test_intact_gzip_under_another_name_only_gets_a_warning(step, capfd):
    (step.root / "examples/Split-train/data.gz").rename(step.root / "examples/Split-train/data.tfrecord")
    assert step.tune(trials=1)
    assert "data.tfrecord is GZIP, but its name" in capfd.readouterr().err


def test_both_steps_check_before_any_job_and_can_be_told_not_to(step):
    write(step.root / "examples/Split-eval/data.gz")
    for run in (step.tune, lambda: step.train("linear")):
        with pytest.raises(DataError, match=r"Split-eval/data\.gz is uncompressed"):
            run()
        assert step.state.names() == []
    assert step.tune(properties={"flock_check_data": "false"})
