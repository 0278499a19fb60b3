"""The folder for a library's own checkpoints, on workers that talk over real connections."""

import functools
import os
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.restarts import FolderStore
from tfx_flock import JobError, frameworks
from tfx_flock.cluster import Cluster
from tfx_flock.frameworks.placement import Placement
from tfx_flock.processes.resources import Ports
from tfx_flock.recovery.checkpointer import Checkpointer, Code
from tfx_flock.recovery.library_folder import LibraryFolder
from tfx_flock.recovery.policy import SavePolicy
from tfx_flock.recovery.results import Results
from tfx_flock.runtime.peers import Peers

FIXTURE = Path(__file__).parent.parent / "data/folder-v3"
LARGE = bytes(range(256)) * 20_000


class Gang:
    """Each call of `run` is a generation, with new folders and the same store."""

    def __init__(self, root):
        self.root, self.said, self.generation, self.ports = root, [], 0, Ports()
        self.port = self.ports.take()

    def peers(self, rank, size):
        placement = Placement(Cluster(), "127.0.0.1", {"messages": self.port}, [size], rank, restarts=self.generation)
        return Peers(placement, "token", self.said.append)

    def run(self, work, size=2, code="code"):
        self.generation += 1

        def one(rank):
            (path := self.root / f"{self.generation}-{rank}").mkdir()
            policy, metrics = functools.partial(SavePolicy, 30, 1, 1), {}
            checkpointer = Checkpointer(
                FolderStore(self.root / "store"), policy, Code(code), self.said.append, not rank, Results(metrics)
            )
            work(rank, path, LibraryFolder(path, checkpointer, self.peers(rank, size)).commit, metrics)
            return contents(path), metrics

        with ThreadPoolExecutor(size) as threads:
            return list(threads.map(one, range(size)))


@pytest.fixture
def gang(tmp_path):
    made = Gang(tmp_path.resolve())
    yield made
    made.ports.close()


def contents(folder):
    def of(path):
        return os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None

    return {str(path.relative_to(folder)): of(path) for path in folder.rglob("*")}


def nothing(*_):
    pass


def two_checkpoints_and_half_of_a_third(rank, path, commit, metrics):
    for step in (1, 2, 3):
        (path / f"step {step}").mkdir()
        (path / f"step {step}" / f"shard {rank}").write_text(f"{step} {rank}")
        if step == 3:
            return
        if rank == 0:
            shutil.rmtree(path / f"step {step - 1}", ignore_errors=True)
            (path / "latest").unlink(missing_ok=True)
            (path / "latest").symlink_to(path / f"step {step}")
        metrics["loss"] = 1 / step
        commit()


SECOND = {"step 2": None, "step 2/shard 0": b"2 0", "step 2/shard 1": b"2 1", "latest": "step 2"}


def test_every_worker_gets_back_all_of_the_last_commit_and_no_more(gang):
    gang.run(two_checkpoints_and_half_of_a_third)
    assert gang.run(nothing) == [(SECOND, {"loss": 0.5})] * 2
    assert gang.run(nothing, code="edited") == [({}, {})] * 2


def test_a_stored_folder_of_version_3_opens(gang):
    shutil.copytree(FIXTURE, gang.root / "store")
    assert gang.run(nothing) == [(SECOND, {"loss": 0.5})] * 2


def test_a_large_file_is_stored_once_and_goes_with_its_last_checkpoint(gang):
    def large_files():
        return [file.name for file in (gang.root / "store").iterdir() if file.stat().st_size >= len(LARGE)]

    def write(rank, path, commit, _metrics):
        if rank and not (path / "table").exists():
            (path / "table").write_bytes(LARGE)
        commit()
        commit()

    def delete(rank, path, commit, _metrics):
        if rank:
            (path / "table").unlink()
        commit()
        commit()

    gang.run(write)
    (first,) = large_files()
    assert gang.run(write) == [({"table": LARGE}, {})] * 2
    assert large_files() == [first]
    assert gang.run(delete) == [({}, {})] * 2
    assert large_files() == []


def test_different_files_under_one_name_are_named(gang):
    def write(rank, path, commit, _metrics):
        (path / "state.pt").write_text(str(rank))
        commit()

    assert gang.run(write, size=3) == [({"state.pt": b"0"}, {})] * 3
    assert gang.said == ["WARNING: workers wrote different things to state.pt. Rank 0's is kept."]


def test_workers_at_different_calls_are_told_so_and_a_stranger_is_ignored(gang):
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(gang.peers(0, 2).meet, "save_checkpoint(step=1)")
        while (stranger := socket.socket()).connect_ex(("127.0.0.1", gang.port)):
            assert not first.done()
            time.sleep(0.01)
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        with pytest.raises(JobError, match=r"Rank 0 has come to save_checkpoint.step=1., and rank 1 to the end"):
            gang.peers(1, 2).meet("the end")
        assert isinstance(first.exception(), JobError)


def test_a_worker_that_has_gone_is_a_lost_peer(gang):
    first = gang.peers(0, 2)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: gang.peers(1, 2).meet("start"))
        first.meet("start")
    with pytest.raises(RuntimeError) as raised:
        first.meet("next")
    assert frameworks.is_lost_peer(str(raised.value))


@pytest.mark.parametrize(
    "own",
    [
        "ConnectionResetError: [Errno 104] Connection reset by peer",
        "torch.distributed.DistNetworkError: The server socket has failed to listen. message: address already in use",
        "torch.distributed.DistBackendError: NCCL error, ncclInvalidUsage: Duplicate GPU detected",
    ],
)
def test_a_workers_own_error_is_no_lost_peer(own):
    assert not frameworks.is_lost_peer(own)
