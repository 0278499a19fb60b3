"""The real clients against real servers, with the faults of real networks."""

import http.server
import itertools
import json
import multiprocessing
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import tensorflow as tf

from tests.e2e.test_vertex import VERTEX
from tests.support import buckets
from tests.support.diagnoses import failures
from tests.support.front import CUT, EMPTY, LOST, CloudStorageFront, S3Front
from tests.support.searches import Driver
from tests.support.store_contract import StoreContract
from tfx_flock import cli, doctor
from tfx_flock.inputs import checks
from tfx_flock.runtime import logs
from tfx_flock.search import journal
from tfx_flock.storage.location import Location
from tfx_flock.storage.stores.base import StorageError, Unavailable

DATA = random.Random(1).randbytes(100_000)


class TestStores(StoreContract):
    @pytest.fixture(params=["gs", "s3", "minio"])
    def scheme(self, request):
        return request.param


def calls(place, tmp_path):
    """Each thing that can be asked of a place that holds `file`, and its answer."""
    file, copy = place / "file", tmp_path / "copy"
    (tmp_path / "source").write_bytes(DATA)
    return {
        "read": (file.read, DATA),
        "stream": (lambda: file.open().read(), DATA),
        "download": (lambda: file.download(copy) or copy.read_bytes(), DATA),
        "tail": (lambda: file.tail(9), DATA[-9:]),
        "size": (file.size, len(DATA)),
        "names": (place.names, ["file"]),
        "files": (lambda: list(place.files()), [file]),
        "is_directory": (place.is_directory, True),
        "write": (lambda: file.write(DATA), None),
        "upload": (lambda: file.upload(tmp_path / "source"), None),
        "delete": (file.delete, None),
    }


def at_first(fault, times=2):
    count = itertools.count()
    return lambda kind, name: fault if next(count) < times else None


@pytest.mark.parametrize("fault", [503, 500, 429, LOST, CUT])
def test_a_passing_fault_changes_no_answer(place, front, tmp_path, fault):
    (place / "file").write(DATA)
    for name, (call, answer) in calls(place, tmp_path).items():
        front.fault = at_first(fault)
        assert call() == answer, name
    assert list(place.files()) == []


def test_a_broken_range_and_an_empty_listing_are_not_believed(place, front):
    (place / "file").write(DATA)
    faults = itertools.cycle([None, CUT, EMPTY])
    front.fault = lambda kind, name: next(faults)
    assert (place / "file").open().read() == DATA
    front.fault = at_first(EMPTY)
    assert place.names() == ["file"]


def test_could_not_tell_is_never_not_there(place, front, tmp_path):
    front.go_out(60)
    for call, _ in calls(place.within(0), tmp_path).values():
        with pytest.raises(Unavailable, match=f"{place}.*503"):
            call()
    assert len(front.requests) == len(calls(place, tmp_path)), "no client tries again by itself"


def test_a_denial_fails_at_once_with_the_right_that_is_needed(place, front, tmp_path, scheme):
    rights = {
        "gs": {"read": "storage.objects.get", "names": "storage.objects.list", "write": "storage.objects.create"},
        "s3": {"read": "s3:GetObject", "names": "s3:ListBucket", "write": "s3:PutObject"},
    }[scheme]
    front.fault = lambda kind, name: 403
    for name, (call, _) in calls(place, tmp_path).items():
        with pytest.raises(StorageError, match=f"{place}.*403.* need {rights.get(name, '')}"):
            call()
    assert len(front.requests) == len(calls(place, tmp_path))


@pytest.mark.parametrize("scheme", ["s3"])
def test_the_servers_own_denial_is_understood(place):
    (place / "file").write(b"1")
    with buckets.environment(buckets.READER):
        assert (place / "file").read() == b"1"
        with pytest.raises(StorageError, match=r"AccessDenied.* need s3:PutObject on flock"):
            (place / "file").write(b"2")


def test_a_missing_bucket_is_named(scheme, front, capsys):
    with pytest.raises(StorageError, match="the bucket nowhere does not exist"):
        Location(f"{scheme}://nowhere/state").names()
    assert cli.main(["status", f"{scheme}://nowhere/state"]) == 1
    assert "the bucket nowhere does not exist" in capsys.readouterr().err


def test_status_tells_a_denial_from_an_empty_folder(place, front, capsys):
    front.fault = lambda kind, name: 403
    assert cli.main(["status", place.uri]) == 1
    assert "The credentials in use need" in capsys.readouterr().err


def test_a_listing_has_all_its_pages_or_none(place, front, scheme, monkeypatch):
    monkeypatch.setattr(CloudStorageFront, "PAGE", 4)  # SeaweedFS has pages of its own, of 1,000.
    names = [f"{number:04d}" for number in range(1003 if scheme == "s3" else 7)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: (place / f"{name}{'/in' * (int(name) % 2)}").write(b""), names))
    front.calm()
    faults = iter([None, 503])
    front.fault = lambda kind, name: next(faults, None)
    assert place.names() == names
    assert [request.kind for request in front.requests] == ["list"] * 4
    assert len(list(place.files())) == len(names)


def test_a_folder_marker_is_no_file(place, tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "data")) as writer:
        writer.write(b"one")
    (place / "data").upload(tmp_path / "data")
    for marker in ("", "empty/"):
        (place / marker).write(b"")
    assert (list(place.files()), (place / "empty").is_directory()) == ([place / "data"], True)
    checked = checks.check([place / name for name in place.names()])
    assert (checked.problems, list(checked.findings)) == ([], [place / "data"])
    place.clear()
    assert place.walk() == []


def test_checks_and_tails_fetch_little(place, front, tmp_path, capsys):
    with tf.io.TFRecordWriter(str(tmp_path / "data")) as writer:
        for _ in range(100):
            writer.write(DATA)
    (place / "Split-train/data-0").upload(tmp_path / "data")
    front.calm()
    assert cli.main(["check-data", f"{place}/Split-*/data-?"]) == 0
    assert "read 1 of 1 files, at least 10 records" in capsys.readouterr().out
    assert logs.tail(place / "Split-train/data-0")
    assert sum(request.received for request in front.requests) < 1.2 * checks.SAMPLED_BYTES


def test_a_forked_process_has_connections_of_its_own(place):
    def read_often(name):
        assert all((place / name).read() == name.encode() * 1000 for _ in range(50))

    for name in "abc":
        (place / name).write(name.encode() * 1000)
    forked = [multiprocessing.get_context("fork").Process(target=read_often, args=name) for name in "ab"]
    for process in forked:
        process.start()
    read_often("c")
    for process in forked:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in forked] == [0, 0]


def test_failed_listings_neither_hide_a_journal_nor_a_rival(place, front):
    first = Driver(place.uri)
    first.ask("a/1")
    first.finish("a/1", 0.5)
    first.ask("a/1")
    front.go_out(1, only="^list")
    second = Driver(place.uri, run="run-2")
    assert second.ledger.best.score == 0.5
    front.go_out(1, only="^list")
    with pytest.raises(journal.Deposed):
        first.finish("a/1", 0.1)


@pytest.mark.parametrize("scheme", ["gs"])
def test_kubeflows_launcher_can_copy_an_output_once_its_markers_are_gone(place):
    from tfx_flock.kubeflow import places

    for name in ("", "Split-train/", "Split-train/data"):
        (place / name).write(b"")
    places.remove_markers(place.uri)
    assert [entry.name for entry in place.parent.walk() if entry.name.startswith(place.name)] == [
        f"{place.name}/Split-train/data"
    ]


def test_a_name_that_has_never_resolved_is_no_outage(place, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr("tfx_flock.storage.location.FIRST_ANSWER_SECONDS", 0.2)
    monkeypatch.setattr("tfx_flock.storage.location._have_answered", set())
    for is_outage in (False, True):
        with buckets.environment({}), monkeypatch.context() as patch:
            patch.setattr(socket, "getaddrinfo", unknown)
            with pytest.raises(StorageError, match="tried for 1 s" if is_outage else "does not resolve") as failure:
                place.within(1).names()
        assert isinstance(failure.value, Unavailable) == is_outage
        assert place.names() == []


@pytest.mark.parametrize("scheme", ["s3"])
def test_one_failure_of_the_credential_server_is_not_the_last_word(place):
    keys = {
        "AccessKeyId": "owner",
        "SecretAccessKey": "not-a-secret",
        "Token": "",
        "Expiration": "2999-01-01T00:00:00Z",
    }
    outages = [503]

    class Credentials(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(outages.pop() if outages and self.command == "GET" else 200)
            self.end_headers()
            self.wfile.write(json.dumps(keys).encode() if self.path.endswith("/role") else b"role")

        do_PUT = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Credentials) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        with buckets.environment({**own, "AWS_EC2_METADATA_DISABLED": "false", "AWS_ACCESS_KEY_ID": ""}):
            assert (place.within(20).names(), outages) == ([], [])
        server.shutdown()


@pytest.mark.parametrize("right", ["write", "read", "list", "delete"])
@pytest.mark.parametrize("scheme", ["s3"])
def test_the_doctor_names_the_right_that_replicas_lack(place, front, emulator, warm, right):
    with S3Front(front.back_port).start() as theirs:
        theirs.fault = lambda kind, name: 403 if kind == right else None
        found = doctor(replace(VERTEX, env={"AWS_ENDPOINT_URL": theirs.url}), place.uri)
        theirs.shutdown()
    words = {"write": "cannot write", "read": "s3:GetObject", "list": "s3:ListBucket", "delete": "s3:DeleteObject"}
    assert (list(failures(found)), words[right] in failures(found)["replica storage"]) == (["replica storage"], True)
    assert (place.walk(), bool(emulator.jobs[0].end_time), theirs.url in found.to_json()) == ([], True, False)
