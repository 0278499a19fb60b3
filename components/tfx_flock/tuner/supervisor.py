"""Keeps one machine's share of a search running: its workers, their heartbeat, and perhaps the coordinator."""

from __future__ import annotations

import functools
import secrets
import time
from collections import Counter
from dataclasses import dataclass, field, replace

from tfx_flock import frameworks, jsonable
from tfx_flock.cluster import Cluster
from tfx_flock.errors import JobError
from tfx_flock.frameworks.placement import Placement
from tfx_flock.processes import memory, resources
from tfx_flock.processes.children import Environment, Exit
from tfx_flock.runtime import crashes, gang, gpus, logs, stalls
from tfx_flock.runtime.program import Ending, Milestone, Program
from tfx_flock.runtime.rendezvous import Rendezvous, meeting_place
from tfx_flock.runtime.stalls import StallWatch
from tfx_flock.runtime.supervision import Superseded, Supervision
from tfx_flock.search import heartbeat, messages
from tfx_flock.storage.invocation import SearchPlan
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Readiness
from tfx_flock.tuner import names
from tfx_flock.tuner.names import COORDINATOR

_HEARTBEAT = "heartbeat"
_MAX_COORDINATOR_RESTARTS = 100
_EXIT_SECONDS = 10.0


@dataclass
class _Worker:
    """One worker process, through all its restarts."""

    name: str
    resources: dict[str, str]
    slot: str
    members: list[str]
    rendezvous: Rendezvous | None = None
    readiness: Readiness = field(default_factory=Readiness)
    id: str = ""
    pid: int = 0
    is_done: bool = False
    dead: dict[str, str] = field(default_factory=dict)


def supervise(supervision: Supervision[SearchPlan]) -> None:
    supervisor = _Supervisor(supervision)
    try:
        with memory.guarded(
            memory.gauges(supervision.invocation.is_remote), supervisor.pids, supervision.children.blame
        ):
            supervisor.run()
    except SystemExit:
        supervision.pass_on_notice(supervisor.worker_names)  # The coordinator stays, to hear what they save.
        raise


class _Supervisor:
    """The supervisor of one replica of a search."""

    def __init__(self, supervision: Supervision[SearchPlan]) -> None:
        self._here, self._search = supervision, supervision.plan.settings
        self._ports, self._alone = resources.Ports(), frameworks.environment_without_peers(supervision.cluster)
        self._listen, self._connect = _coordinator_addresses(supervision.cluster, self._ports)
        self._roster_file = Location.of(supervision.scratch / "roster.json")
        self._roster: heartbeat.Roster | None = None
        self._dead: dict[str, str] = {}
        self._false_starts: Counter[str] = Counter()
        self._heartbeat_crashes = crashes.CrashLoop(time.monotonic)
        self._coordinator_restarts = self._closing_crashes = 0
        self._workers = {worker.name: worker for worker in self._plan_workers()}
        self.worker_names = list(self._workers)
        self._watches: dict[str, StallWatch] = {}
        self._stalled: list[str] = []

    def run(self) -> None:
        here, is_chief = self._here, self._here.cluster.is_chief
        if is_chief:
            self._start_coordinator()
        self._start_missing_workers()
        self._start_heartbeat()
        finished_at = None
        while is_chief or not all(worker.is_done for worker in self._workers.values()):
            for ended in here.step():
                if ended.name == COORDINATOR and here.is_finished:
                    return
                self._on_exit(ended)
            if not here.is_finished:
                self._check_for_stalls()
                self._start_missing_workers()
                continue
            self._write_roster()
            finished_at = finished_at or time.monotonic()
            is_busy = any(
                worker.pid and here.has_reached(worker.name, Milestone.READY) for worker in self._workers.values()
            )
            if COORDINATOR not in here.children and (not is_busy or time.monotonic() - finished_at > _EXIT_SECONDS):
                return

    def pids(self) -> dict[str, int]:
        return {worker.name: pid for worker in self._workers.values() if (pid := worker.pid)}

    def _plan_workers(self) -> list[_Worker]:
        here, size = self._here, self._search.workers_per_trial
        plan, cluster = here.plan, here.cluster
        first = plan.per_replica * (0 if cluster.is_chief else cluster.index + 1)
        numbers = range(first, min(first + plan.per_replica, plan.parallel_trials * size))
        workers = []
        for number, share in zip(numbers, resources.divide_this_machine(len(numbers)), strict=True):
            members = [names.worker_name(number - number % size + rank) for rank in range(size)]
            worker = _Worker(names.worker_name(number), share, names.slot_name(number // size, size), members)
            if size > 1:
                # No limits: a gang restarts after each trial that fails, and the search goes on without one.
                worker.rendezvous = Rendezvous(here, here.run.gang(worker.slot), worker.name, members, gang.Limits())
                place = meeting_place(cluster, self._ports)
                address = f"{place.host}:{self._ports.take()}"
                worker.readiness = replace(place, address=address, gpus=gpus.identities(share))
            workers.append(worker)
        return workers

    def _on_exit(self, ended: Exit) -> None:
        here, has_crashed = self._here, ended.code not in set(Ending)
        if ended.name == _HEARTBEAT:
            self._restart_heartbeat(ended)
            return
        if has_crashed:
            here.logs.add_line(ended.name, f"{ended.name} {ended}")
        if not here.is_finished and ended.code != Ending.PEER_LOST:
            self._count_false_start(ended)
        if ended.name == COORDINATOR:
            self._restart_coordinator(ended)
            return
        worker = self._workers[ended.name]
        if has_crashed and here.has_reached(worker.name, Milestone.CLOSING) and not here.is_finished:
            self._closing_crashes += 1
            if self._closing_crashes >= self._search.max_crashes_per_trial:
                raise JobError(f"{worker.name} died {self._closing_crashes} times after the last trial. It {ended}.")
        worker.pid, worker.is_done = 0, ended.code == Ending.DONE or here.is_finished
        if has_crashed or (worker.is_done and not worker.rendezvous):
            worker.dead = {worker.id: str(ended)}
            self._dead = dict([*self._dead.items(), *worker.dead.items()][-heartbeat.DEATHS_KEPT :])

    def _watch(self, name: str, pid: int, peers: list[str]) -> None:
        shortest = min(self._search.stall_timeout, self._search.startup_timeout)
        self._watches[name] = StallWatch(self._here, name, pid, peers, shortest)

    def _check_for_stalls(self) -> None:
        """A trial that stalls fails alone. Any other code that does ends the job."""
        here, search = self._here, self._search
        for name, watch in self._watches.items():
            if name not in here.children or not watch.wants_sample:
                continue
            limit, setting, is_ready = search.stall_timeout, "stall_timeout", here.has_reached(name, Milestone.READY)
            if not is_ready and search.startup_timeout < limit:
                limit, setting = search.startup_timeout, "startup_timeout"
            if not (stacks := watch.check(limit)):
                continue
            account = stalls.account(limit, f"Search({setting}=...)", stacks)
            if name == COORDINATOR or not is_ready or here.has_reached(name, Milestone.CLOSING):
                others = [
                    f"{other}:\n{each.stacks()}"
                    for other, each in self._watches.items()
                    if other != name and other in here.children
                ]
                raise JobError("\n".join([f"{name if is_ready else f'In tuner_fn, {name}'} {account}", *others]))
            self._stalled = [*self._stalled, self._workers[name].id][-heartbeat.DEATHS_KEPT :]
            here.children.kill(name, account)

    def _count_false_start(self, ended: Exit) -> None:
        name = ended.name
        count = self._false_starts[name] = (
            0 if self._here.has_reached(name, Milestone.READY) else self._false_starts[name] + 1
        )
        if count >= crashes.MAX_IN_A_ROW:
            log = self._here.end_of_log(name)
            raise JobError(f"{name} died {count} times in a row before tuner_fn returned. It {ended}:\n{log}")

    def _start_missing_workers(self) -> None:
        for worker in (worker for worker in self._workers.values() if not worker.is_done):
            if worker.rendezvous:
                self._advance_gang(worker, worker.rendezvous)
            elif not worker.pid:
                self._start_worker(worker, secrets.token_hex(4), self._alone)
        self._write_roster()

    def _advance_gang(self, worker: _Worker, rendezvous: Rendezvous) -> None:
        if isinstance(decision := rendezvous.advance(worker.readiness), gang.Launch):
            members = rendezvous.readiness()
            leader, *others = (member.address or "" for member in members)
            rank = worker.members.index(worker.name)
            cluster = Cluster(
                "worker" if rank else "chief", max(0, rank - 1), {"chief": (leader,), "worker": tuple(others)}
            )
            env = {**self._alone, **gpus.collective_environment([member.gpus for member in members])}
            placement = Placement(cluster, members[0].host, members[0].ports, [1] * len(members), run_id=worker.slot)
            env |= frameworks.environment(cluster, placement)
            self._start_worker(worker, str(decision.generation), env, placement)
        elif worker.name not in self._here.children:
            worker.pid = 0

    def _start_worker(
        self, worker: _Worker, incarnation: str, env: Environment, placement: Placement | None = None
    ) -> None:
        worker.id = f"{worker.slot}/{incarnation}"
        news = messages.Heartbeat([], worker.dead, self._stalled)
        program = Program("tfx_flock.tuner.worker:work", (self._connect, worker.id, news, placement))
        worker.pid = self._here.start(
            worker.name, program, {**worker.resources, **env}, has_peers=len(worker.members) > 1
        )
        self._watch(worker.name, worker.pid, worker.members)

    def _start_coordinator(self) -> None:
        program = Program("tfx_flock.tuner.coordination:coordinate", (self._listen,))
        pid = self._here.start(COORDINATOR, program, {**self._alone, **resources.NO_GPU})
        self._watch(COORDINATOR, pid, [])

    def _restart_coordinator(self, ended: Exit) -> None:
        if ended.code == Ending.DONE:
            return  # A worker's tuner_fn runs the whole search.
        if ended.code == Ending.RETIRED:
            raise Superseded
        self._coordinator_restarts += 1
        if self._coordinator_restarts > _MAX_COORDINATOR_RESTARTS:
            raise JobError(f"The coordinator has died {self._coordinator_restarts} times. The last time, it {ended}.")
        self._start_coordinator()

    def _start_heartbeat(self) -> None:
        token, lease = self._here.invocation.token, self._search.lease_timeout
        beat = functools.partial(heartbeat.beat, self._connect, token, self._roster_file, lease)
        self._here.children.start(_HEARTBEAT, beat, str(self._here.scratch / f"{_HEARTBEAT}.log"), {})

    def _restart_heartbeat(self, ended: Exit) -> None:
        """It has a log among the others only once it has something to tell."""
        name, own_log = self._here.cluster.name, Location.of(self._here.scratch / f"{_HEARTBEAT}.log")
        story = f"The heartbeat of {name} {ended}.\n{logs.tail(own_log)}".rstrip()
        own_log.delete()
        self._here.logs.add_line(f"{_HEARTBEAT}-{name}", story)
        if self._heartbeat_crashes.is_hopeless() and not self._here.is_finished:
            raise JobError(f"{story}\nThat is {crashes.MAX_IN_A_ROW} times in a row, and no worker can keep a trial.")
        self._start_heartbeat()

    def _write_roster(self) -> None:
        alive = [(worker.id, worker.pid) for worker in self._workers.values() if worker.pid]
        roster = heartbeat.Roster(alive, self._dead, self._stalled)
        if roster != self._roster:
            self._roster = roster
            self._roster_file.write(jsonable.encode(roster))


def _coordinator_addresses(cluster: Cluster, ports: resources.Ports) -> tuple[str, str]:
    """Where the coordinator listens, and where this machine's workers find it."""
    if cluster.size == 1 or cluster.chief_address is None:
        address = f"127.0.0.1:{ports.take()}"
        return address, address
    host, _, port = cluster.chief_address.rpartition(":")
    if resources.is_loopback(host) or not cluster.is_chief:
        return cluster.chief_address, cluster.chief_address
    # A replica cannot count on resolving its own name.
    return f"[::]:{port}", f"127.0.0.1:{port}"
