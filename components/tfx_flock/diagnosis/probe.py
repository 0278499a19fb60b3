"""What each replica of the doctor's job runs: `python -m tfx_flock.diagnosis.probe FOLDER`."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from tfx_flock import cluster, frameworks
from tfx_flock.backends.job import GPUS_VARIABLE
from tfx_flock.diagnosis import findings
from tfx_flock.diagnosis.findings import Check
from tfx_flock.errors import JobError
from tfx_flock.frameworks.tensorflow import imports, runtime
from tfx_flock.processes import children, resources
from tfx_flock.runtime import gpus, logs
from tfx_flock.storage.location import BRIEF_SECONDS, Location
from tfx_flock.storage.polling import Backoff
from tfx_flock.storage.stores import table

WAIT_VARIABLE = "TFX_FLOCK_DOCTOR_WAIT"
"""The seconds that a replica gives its peer's ports to answer. Other waits are multiples of it."""
_LIFE_SECONDS = 3600.0


def preload() -> None:
    imports.preload()


def main(argv: list[str]) -> int:
    if os.environ.get(table.PLUGINS_VARIABLE) or not table.is_native(argv[0]):
        preload()
    with tempfile.TemporaryDirectory(prefix="tfx-flock-") as scratch:
        return _Probe(Location.of(argv[0], BRIEF_SECONDS), Path(scratch)).run()


class _Probe:
    """One replica's checks. The two know of each other through the folder alone, and need not be able to list it."""

    def __init__(self, folder: Location, scratch: Path) -> None:
        view = cluster.current()
        # Vertex lists a Reduction Server pool where parameter servers would be.
        self._cluster = replace(view, addresses={role: hosts for role, hosts in view.addresses.items() if role != "ps"})
        self._folder, self._scratch, self._name = folder, scratch, view.name
        self._peer = next(name for name in findings.REPLICAS if name != view.name)
        self._wait = float(os.environ[WAIT_VARIABLE])

    def run(self) -> int:
        if self._read(f"{self._name}.left"):
            self._report(Check("notice", "passed", "The service starts a replica again that exits on a notice."))
            return self._linger()
        try:
            findings.versions_of(self._folder, self._name).write(findings.Versions(findings.versions()))
        except OSError as error:
            print(error, flush=True)
            return findings.CANNOT_WRITE_EXIT
        fix = "Give the job's service account, or the keys in its variables, that right under the root."
        if self._report(findings.check_store("replica storage", self._folder / self._name, fix)).outcome != "passed":
            return self._linger()
        self._report(self._in_process("image", _import, "Install the image as container/Dockerfile does."))
        self._report(self._gpus())
        if self._report(self._ports()).outcome == "passed" and self._peer_has_passed("image", "gpus", "ports"):
            self._report(self._all_reduce())
        else:
            self._report(Check("all-reduce", "skipped", "It needs the image, the ports and any GPUs."))
        if self._cluster.is_chief or not self._await(f"{self._peer}.all-reduce.json"):
            return self._linger()
        (self._folder / f"{self._name}.left").write(b"on a notice")
        return 128 + signal.SIGTERM

    def _report(self, check: Check) -> Check:
        check = findings.without(findings.secrets_in(os.environ), check)
        print(check, flush=True)
        findings.report_of(self._folder, self._name, check.name).write(check)
        return check

    def _read(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError):  # Without the right to list, S3 answers 403 for what is missing.
            return (self._folder / name).within(0).read()
        return None

    def _await(self, name: str) -> bytes | None:
        """None if the doctor has had enough first."""
        deadline, looks = time.monotonic() + _LIFE_SECONDS, Backoff(self._folder, 2.0)
        while (found := self._read(name)) is None and not self._read(findings.DONE) and time.monotonic() < deadline:
            looks.sleep()
        return found

    def _linger(self) -> int:
        """The chief's exit ends the job, also for an account that may not cancel it."""
        self._await(findings.DONE)
        return 0

    def _peer_has_passed(self, *names: str) -> bool:
        self._await(f"{self._peer}.{names[-1]}.json")
        reports = (findings.report_of(self._folder, each, name).read() for each in findings.REPLICAS for name in names)
        return all(report and report.outcome != "failed" for report in reports)

    def _in_process(
        self, name: str, work: Callable[[], int], fix: str, env: children.Environment | None = None
    ) -> Check:
        """In a process of its own, which may hang or crash. Its last line says what it has found."""
        log, seconds = self._scratch / f"{name}.log", max(3 * self._wait, 120)
        deadline = time.monotonic() + seconds
        with children.Children(seconds) as processes:
            processes.start(name, work, str(log), env or {})
            while not (ended := processes.reap(0.1)) and time.monotonic() < deadline:
                pass
        output = logs.tail(Location.of(log), 1500)
        if ended and ended[0].code == 0:
            return Check(name, "passed", output.rpartition("\n")[2])
        return Check(name, "failed", f"It {ended[0] if ended else f'hung for {seconds:g} s'}.\n{output}".strip(), fix)

    def _gpus(self) -> Check:
        if not gpus.are_expected():
            return Check("gpus", "skipped", "The settings ask for none.")
        fix = f"Use the GPU variant of container/Dockerfile. If TensorFlow needs none, set {GPUS_VARIABLE}=0."
        check = self._in_process("gpus", gpus.probe, fix)
        return replace(check, detail="TensorFlow sees them.") if check.outcome == "passed" else check

    def _ports(self) -> Check:
        """The port that the service lists, and a free one at the machine's own address, which trials' workers use."""
        listed = self._cluster.addresses[self._cluster.role][0]
        host, _, port = listed.rpartition(":")
        fix = "Allow TCP between the job's replicas, on port 2222 and on high ports: see NetworkPolicies and firewalls."
        try:
            with self._answering(int(port)), self._answering(0) as free:
                (self._folder / f"{self._name}.addresses").write(
                    f"{listed} {resources.own_address(host)}:{free}".encode()
                )
                if not (theirs := self._await(f"{self._peer}.addresses")):
                    return Check("ports", "skipped", f"{self._peer} has not come.")
                problems = [problem for address in theirs.decode().split() if (problem := self._call(address))]
                (self._folder / f"{self._name}.called").write(b"done")
                self._await(f"{self._peer}.called")
        except OSError as error:
            (self._folder / f"{self._name}.addresses").write(b"")  # Or its peer would wait for them.
            (self._folder / f"{self._name}.called").write(b"done")
            return Check(
                "ports", "failed", f"It cannot listen on {listed}: {error}", "Keep other containers off that port."
            )
        if problems:
            return Check("ports", "failed", "\n".join(problems), fix)
        return Check("ports", "passed", "Each replica reaches the other, by its name and by its address.")

    @contextlib.contextmanager
    def _answering(self, port: int) -> Iterator[int]:
        def answer() -> None:
            with contextlib.suppress(OSError):
                while True:
                    with server.accept()[0] as caller:
                        caller.sendall(self._name.encode())

        both = socket.has_dualstack_ipv6()
        with socket.create_server(
            ("", port), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
        ) as server:
            threading.Thread(target=answer, daemon=True).start()
            try:
                yield server.getsockname()[1]
            finally:
                with contextlib.suppress(OSError):
                    server.shutdown(socket.SHUT_RDWR)  # Or the thread would hold the port, which TensorFlow needs next.

    def _call(self, address: str) -> str | None:
        """What went wrong, if anything. DNS can take half a minute to know a new replica."""
        host, _, port = address.rpartition(":")
        deadline = time.monotonic() + self._wait
        while True:
            try:
                with socket.create_connection((host.strip("[]"), int(port)), min(5.0, self._wait)) as peer:
                    if peer.recv(100) == self._peer.encode():
                        return None
                problem = "something else has answered"
            except OSError as error:
                problem = str(error)
            if time.monotonic() > deadline:
                return f"{self._peer} cannot be reached at {address}: {problem}."
            time.sleep(0.5)

    def _all_reduce(self) -> Check:
        (self._folder / f"{self._name}.devices").write(" ".join(["cpu", *gpus.identities({})]).encode())
        devices = [(self._await(f"{name}.devices") or b"").decode().split()[1:] for name in findings.REPLICAS]
        fix = "Give the replicas a larger /dev/shm, or set TFX_FLOCK_NCCL=0. With no GPUs, unset any proxy for gRPC."
        try:
            env = {**frameworks.environment(self._cluster), **gpus.collective_environment(devices)}
        except JobError as error:
            return Check("all-reduce", "failed", str(error), "Drop the Reduction Server, or do as that says.")
        return self._in_process("all-reduce", self._add_up, fix, env)

    def _add_up(self) -> int:
        imports.preload()
        uses_nccl = os.environ.get(cluster.NCCL_VARIABLE) == "1"
        found, wanted = runtime.sum_of_replica_numbers(uses_nccl)
        (self._folder / f"{self._name}.added").write(b"done")
        self._await(f"{self._peer}.added")  # It may still be fetching this replica's share.
        print(f"The replicas' numbers add up to {found:g}, of {wanted:g}, with {'NCCL' if uses_nccl else 'gRPC'}.")
        return int(found != wanted)


def _import() -> int:
    imports.preload()
    importlib.import_module("tfx_flock.replica").preload()
    print("It imports TFX and TensorFlow.")
    return 0


if __name__ == "__main__":
    children.run_and_exit(lambda: main(sys.argv[1:]))
