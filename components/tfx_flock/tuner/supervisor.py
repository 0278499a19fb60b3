"""Keeps one machine's share of a search running: its workers, their pulse, and perhaps the chief."""

from __future__ import annotations

import functools
import ipaddress
import secrets
import signal
import time
from dataclasses import dataclass, field

from tfx_flock.cluster import Cluster
from tfx_flock.errors import JobError
from tfx_flock.processes import resources
from tfx_flock.processes.children import Environment, Exit
from tfx_flock.search import pulse
from tfx_flock.settings.work import Search
from tfx_flock.steps import logs
from tfx_flock.steps.machine import Machine
from tfx_flock.steps.rendezvous import Rendezvous
from tfx_flock.steps.task import Ending
from tfx_flock.storage import Location
from tfx_flock.tuner import layout

_NO_CLUSTER: Environment = {"TF_CONFIG": None, "CLUSTER_SPEC": None}
_MAX_FALSE_STARTS = 5
_MAX_CHIEF_RESTARTS = 100
_FAREWELL_SECONDS = 10.0


@dataclass
class _Slot:
    name: str
    share: dict[str, str]
    group: str
    members: list[str]
    rendezvous: Rendezvous | None = None
    address: str = ""
    worker: str = ""
    pid: int = 0
    is_done: bool = False
    dead: dict[str, str] = field(default_factory=dict)


def supervise(machine: Machine) -> None:
    _Supervisor(machine).run()


class _Supervisor:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._search = Search.from_json(machine.invocation.plan["search"])
        self._ports = resources.Ports()
        self._listen, self._connect = _chief_addresses(machine.cluster, self._ports)
        self._roster = Location.of(machine.scratch / "roster.json")
        self._dead: dict[str, str] = {}
        self._false_starts: dict[str, int] = {}
        self._chief_restarts = self._closing_crashes = 0
        self._slots = {slot.name: slot for slot in self._plan_slots()}

    def run(self) -> None:
        machine, is_chief = self._machine, self._machine.cluster.is_chief
        if is_chief:
            self._start_chief()
        for slot in self._slots.values():
            self._restart(slot)
        self._write_roster()
        self._start_pulse()
        finished_at = None
        while is_chief or not all(slot.is_done for slot in self._slots.values()):
            for ended in machine.step():
                if ended.name == "chief" and machine.is_finished:
                    return
                self._on_exit(ended)
            if not machine.is_finished:
                self._regroup()
                continue
            finished_at = finished_at or time.monotonic()
            is_busy = any(slot.pid and self._is_ready(slot.name) for slot in self._slots.values())
            if "chief" not in machine.children and (not is_busy or time.monotonic() - finished_at > _FAREWELL_SECONDS):
                return

    def _plan_slots(self) -> list[_Slot]:
        machine, size = self._machine, self._search.workers_per_trial
        plan, cluster = machine.invocation.plan, machine.cluster
        first = plan["per_replica"] * (0 if cluster.is_chief else cluster.index + 1)
        numbers = range(first, min(first + plan["per_replica"], plan["parallel_trials"] * size))
        slots = []
        for number, share in zip(numbers, resources.divide_this_machine(len(numbers)), strict=True):
            group = number // size
            members = [f"worker-{group * size + rank}" for rank in range(size)]
            slot = _Slot(f"worker-{number}", share, layout.slot_name(group, size), members)
            if size > 1:
                slot.rendezvous = Rendezvous(machine.run.place / "groups" / slot.group, slot.name, members)
                host = (
                    cluster.addresses[cluster.role][cluster.index].rpartition(":")[0]
                    if cluster.size > 1
                    else "127.0.0.1"
                )
                slot.address = f"{host}:{self._ports.take()}"
            slots.append(slot)
        return slots

    def _on_exit(self, ended: Exit) -> None:
        machine = self._machine
        if ended.name == "pulse":
            self._start_pulse()
            return
        if ended.code not in set(Ending):
            machine.logs.add_line(ended.name, f"{ended.name} {ended}")
        if not machine.is_finished and ended.code != Ending.PEER_LOST:
            self._count_false_start(ended)
        if ended.name == "chief":
            if ended.code == Ending.DONE:
                return  # A worker's tuner_fn runs the whole search.
            if ended.code == Ending.RETIRED:
                raise SystemExit(128 + signal.SIGTERM)  # Neither success nor failure: either would end the job.
            self._chief_restarts += 1
            if self._chief_restarts > _MAX_CHIEF_RESTARTS:
                raise JobError(f"The chief has died {self._chief_restarts} times. The last time, it {ended}.")
            self._start_chief()
            return
        slot = self._slots[ended.name]
        if ended.code not in set(Ending) and (machine.scratch_of(slot.name) / "closing").exists():
            self._closing_crashes += 1
            if self._closing_crashes >= self._search.max_crashes_per_trial and not machine.is_finished:
                raise JobError(f"{slot.name} died {self._closing_crashes} times after the last trial. It {ended}.")
        slot.pid, slot.is_done = 0, ended.code == Ending.DONE or machine.is_finished
        if ended.code not in set(Ending) or (slot.is_done and not slot.rendezvous):
            slot.dead = {slot.worker: str(ended)}
            self._dead = dict([*self._dead.items(), *slot.dead.items()][-pulse.DEATHS_KEPT :])
        if not slot.is_done:
            self._restart(slot)
        self._write_roster()

    def _count_false_start(self, ended: Exit) -> None:
        count = 0 if self._is_ready(ended.name) else self._false_starts.get(ended.name, 0) + 1
        self._false_starts[ended.name] = count
        if count >= _MAX_FALSE_STARTS:
            log = logs.tail(Location.of(self._machine.logs.path(ended.name)))
            raise JobError(f"{ended.name} died {count} times in a row before tuner_fn returned. It {ended}:\n{log}")

    def _is_ready(self, name: str) -> bool:
        return (self._machine.scratch_of(name) / "ready").exists()

    def _restart(self, slot: _Slot) -> None:
        if slot.rendezvous:
            slot.rendezvous.join({"address": slot.address})
        else:
            self._start_worker(slot, secrets.token_hex(4), _NO_CLUSTER)

    def _regroup(self) -> None:
        for slot in self._slots.values():
            rendezvous = slot.rendezvous
            if rendezvous is None or slot.is_done:
                continue
            if rendezvous.is_superseded():
                self._machine.children.stop([slot.name])
                slot.pid = 0
                self._restart(slot)
            elif not slot.pid and not rendezvous.missing():
                leader, *others = (note["address"] for note in rendezvous.notes().values())
                rank = slot.members.index(slot.name)
                addresses = {"chief": (leader,), "worker": tuple(others)}
                cluster = Cluster("worker" if rank else "chief", max(0, rank - 1), addresses)  # type: ignore[arg-type]
                self._start_worker(slot, str(rendezvous.generation), {**_NO_CLUSTER, "TF_CONFIG": cluster.tf_config()})
            else:
                continue
            self._write_roster()

    def _start_worker(self, slot: _Slot, incarnation: str, env: Environment) -> None:
        slot.worker = f"{slot.group}/{incarnation}"
        slot.pid = self._machine.start(
            slot.name,
            "tfx_flock.tuner.worker:work",
            {**slot.share, **env},
            has_peers=slot.rendezvous is not None,
            address=self._connect,
            worker=slot.worker,
            is_leader=slot.name == slot.members[0],
            dead=slot.dead,
        )

    def _start_chief(self) -> None:
        self._machine.start(
            "chief", "tfx_flock.tuner.chief:lead", {**_NO_CLUSTER, **resources.NO_GPU}, address=self._listen
        )

    def _start_pulse(self) -> None:
        token, lease = self._machine.invocation.token, self._search.lease_timeout
        beat = functools.partial(pulse.beat, self._connect, token, self._roster, lease)
        self._machine.children.start("pulse", beat, str(self._machine.scratch / "pulse.log"), {})

    def _write_roster(self) -> None:
        alive = [(slot.worker, slot.pid) for slot in self._slots.values() if slot.pid]
        self._roster.write_json({"alive": alive, "dead": self._dead})


def _chief_addresses(cluster: Cluster, ports: resources.Ports) -> tuple[str, str]:
    """Where the chief listens, and where this machine's workers find it."""
    if cluster.size == 1 or cluster.chief_address is None:
        address = f"127.0.0.1:{ports.take()}"
        return address, address
    host, _, port = cluster.chief_address.rpartition(":")
    if _is_loopback(host) or not cluster.is_chief:
        return cluster.chief_address, cluster.chief_address
    # A replica cannot count on resolving its own name.
    return f"[::]:{port}", f"127.0.0.1:{port}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
