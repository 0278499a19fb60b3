"""Runs one training replica, in step with its peers, and restarts with them when one is lost."""

from __future__ import annotations

import itertools
import os
import signal
import time
from dataclasses import replace

from tfx_flock import frameworks
from tfx_flock.cluster import REDUCTION_VARIABLE, Cluster, replica_name
from tfx_flock.errors import JobError
from tfx_flock.frameworks.placement import Placement
from tfx_flock.processes import resources
from tfx_flock.processes.children import Exit
from tfx_flock.runtime import gang, gpus, rendezvous, stalls
from tfx_flock.runtime.program import Ending, Milestone, Program
from tfx_flock.runtime.rendezvous import Rendezvous
from tfx_flock.runtime.stalls import StallWatch
from tfx_flock.runtime.supervision import Supervision
from tfx_flock.settings.work import Replicas
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.storage.notes import Readiness
from tfx_flock.storage.signals import Done, Signal
from tfx_flock.trainer import ending

_WORK = "tfx_flock.trainer.work"
_STALL_SETTING = "Replicas(stall_timeout=...)"


def supervise(here: Supervision[TrainingPlan]) -> None:
    replicas, cluster = here.plan.settings, here.cluster
    if not replicas.parameter_servers:
        # Vertex lists a Reduction Server pool where parameter servers would be.
        cluster = replace(cluster, addresses={role: hosts for role, hosts in cluster.addresses.items() if role != "ps"})
    if here.plan.borrows_evaluator:
        cluster = cluster.with_evaluator()
    if cluster.role == "evaluator":
        _evaluate(here, replicas)
        return
    expected = replicas.workers + replicas.parameter_servers
    if cluster.size != expected:
        raise JobError(f"The job should have {expected} replicas, but TF_CONFIG or CLUSTER_SPEC lists {cluster.size}.")
    _Member(here, cluster, replicas).run()


def _evaluate(here: Supervision[TrainingPlan], replicas: Replicas) -> None:
    losses = scored = 0
    while losses <= replicas.max_restarts:
        # With no cluster, no strategy that `eval_fn` makes can wait for the training replicas.
        pid = here.start(
            "evaluator",
            Program("tfx_flock.trainer.evaluator:evaluate"),
            {**_threads(), **frameworks.environment_without_peers(here.cluster)},
        )
        watch = StallWatch(here, "evaluator", pid, [], replicas.stall_timeout)
        while not (ended := here.step()):
            if stacks := watch.check(replicas.stall_timeout):
                raise JobError(f"The evaluator {stalls.account(replicas.stall_timeout, _STALL_SETTING, stacks)}")
        if ended[0].code == Ending.DONE:
            return
        before, scored = scored, len(here.run.evaluated_checkpoints())
        losses = 1 if scored > before else losses + 1
    problem = f"The evaluator {ended[0]}, and has used up Replicas(max_restarts={replicas.max_restarts})."
    if not here.signals.has_model:
        raise JobError(problem)
    here.run.say(f"WARNING: {problem} The model is kept, without its last evaluation.")
    here.run.signal(Signal.EVALUATED)


def _threads(processes: int = 1) -> dict[str, str]:
    """Each of several processes sees all of its worker's GPUs, as under torchrun."""
    if processes > 1:
        return resources.divide(processes, resources.core_count(), [], os.environ)[-1]
    return resources.divide_this_machine(1)[0]


def _process_names(replica: str, count: int) -> list[str]:
    return [replica, *(f"{replica}-p{number}" for number in range(1, count))]


class _Member:
    """The supervisor of one replica in a training job's gang."""

    def __init__(self, here: Supervision[TrainingPlan], cluster: Cluster, replicas: Replicas) -> None:
        self._here, self._cluster, self._replicas, self._name = here, cluster, replicas, cluster.name
        self._members = [
            replica_name(role, i) for role, hosts in cluster.addresses.items() for i in range(len(hosts))
        ] or ["chief"]
        limits = gang.Limits(replicas.max_restarts, replicas.startup_timeout)
        self._rendezvous = Rendezvous(here, here.run.gang(), self._name, self._members, limits)
        self._watches: list[StallWatch] = []
        self._all_reduces = cluster.size > 1 and not replicas.parameter_servers
        # A lone worker has no group unless it is asked for, as its code then runs as under stock TFX.
        self._has_group = self._all_reduces or bool(replicas.processes_per_worker)
        self._ports = resources.Ports()
        place = rendezvous.meeting_place(cluster, self._ports) if self._has_group and cluster.is_chief else Readiness()
        self._own = replace(place, gpus=gpus.identities({}) if self._has_group else [])
        if replicas.processes_per_worker == "gpu" and not self._own.gpus:
            raise JobError(
                f"Replicas(processes_per_worker='gpu'): {self._name} has no GPU, or no nvidia-smi on its PATH to list "
                "them. Give it GPUs, or give a number."
            )

    def run(self) -> None:
        try:
            self._train()
            trainers = ["chief"] if self._replicas.parameter_servers else self._members
            ending.see_out(self._here, self._name, trainers, self._rendezvous.generation)
        except SystemExit:
            self._here.pass_on_notice(self._rendezvous.processes)
            raise

    def _train(self) -> None:
        here = self._here
        readiness = Readiness(cause=f"{self._name} was restarted by the backend")
        while not (here.is_finished or here.signals.has_model):
            told = replace(self._own, cause=readiness.cause, symptom=readiness.symptom, log=readiness.log)
            match self._rendezvous.advance(told):
                case gang.Launch(generation):
                    self._launch(generation)
                case gang.Fail(missing):
                    raise self._failure(list(missing))
            ended = here.step()
            if self._name in here.children and here.has_reached(self._name, Milestone.CLOSING):
                here.expect_news()
            readiness = self._account_of_all(ended) if ended else Readiness()
            if self._name in here.children and not here.signals.has_model:
                for watch in self._watches:
                    self._check_for_stall(watch)

    def _check_for_stall(self, watch: StallWatch) -> None:
        replicas, generation = self._replicas, self._rendezvous.generation
        done = [name for name in self._members if Done(generation, name) in self._here.signals]
        limit, setting = replicas.stall_timeout, _STALL_SETTING
        if done and replicas.startup_timeout < limit:
            limit, setting = replicas.startup_timeout, "Replicas(startup_timeout=...)"
        if stacks := watch.check(limit):
            hint = f"run_fn has returned on {', '.join(done)}. Every worker must make the same calls, saving included. "
            raise JobError(f"{hint if done else ''}The job {stalls.account(limit, setting, stacks)}")

    def _account_of_all(self, ended: list[Exit]) -> Readiness:
        """Ends this worker's other processes too. One of them may be about to say that it is the cause."""
        here, deadline = self._here, time.monotonic() + gang.LAST_WORDS_SECONDS
        accounts = list(map(self._account_of, ended))
        while any(name in here.children for name in self._rendezvous.processes) and time.monotonic() < deadline:
            accounts += map(self._account_of, here.step())
        here.children.stop(self._rendezvous.processes, grace=0)
        return next((each for each in accounts if each.cause), accounts[0])

    def _account_of(self, ended: Exit) -> Readiness:
        log = self._here.end_of_log(ended.name)
        if ended.code == Ending.PEER_LOST:
            return Readiness(symptom=f"{ended.name} lost its peers", log=log)
        if ended.code == Ending.ON_NOTICE:
            return Readiness(symptom="A replica was told to stop (SIGTERM)")
        self._here.logs.add_line(ended.name, what := f"{ended.name} {ended}")
        is_symptom = ended.code != -signal.SIGKILL and frameworks.is_lost_peer(log)
        return Readiness(symptom=what, log=log) if is_symptom else Readiness(cause=what, log=log)

    def _launch(self, generation: int) -> None:
        replicas = self._replicas
        if generation and self._cluster.is_chief:
            count = f"{generation - self._rendezvous.saved_in} of {replicas.max_restarts}"
            text = f"{self._cause()[0]}; restart {count} since the last checkpoint"
            self._here.run.announce(f"restart-{generation}", text)
        told = self._rendezvous.readiness(None if self._own.gpus else 1) if self._has_group else []
        first = self._placement(told, generation) if told else None
        sizes = dict(zip(self._members, first.sizes if first else itertools.repeat(1), strict=False))
        everyone = [name for member, size in sizes.items() for name in _process_names(member, size)]
        shared: dict[str, str | None] = {**_threads(sizes[self._name])}
        if not os.environ.get(REDUCTION_VARIABLE):  # Its plugin has no other way to learn the servers' addresses.
            shared["CLUSTER_SPEC"] = None
        if self._all_reduces:
            shared |= gpus.collective_environment([each.gpus for each in told] if self._own.gpus else [])
        serves = replicas.parameter_servers and not self._cluster.is_chief
        self._rendezvous.processes, self._watches = _process_names(self._name, sizes[self._name]), []
        for local_rank, name in enumerate(self._rendezvous.processes):
            placement = replace(first, local_rank=local_rank) if first else None
            program = Program(f"{_WORK}:serve") if serves else Program(f"{_WORK}:train", (generation, placement))
            env = {**shared, **frameworks.environment(self._cluster, placement)}
            pid = self._here.start(name, program, env, has_peers=len(everyone) > 1)
            shortest = min(replicas.stall_timeout, replicas.startup_timeout)
            self._watches.append(StallWatch(self._here, name, pid, everyone, shortest))

    def _placement(self, told: list[Readiness], generation: int) -> Placement:
        """Of this worker's first process."""
        count = self._replicas.processes_per_worker or 1
        sizes = [count] * len(self._members) if isinstance(count, int) else [len(each.gpus) for each in told]
        return Placement(
            self._cluster,
            told[0].host,
            told[0].ports,
            sizes,
            run_id=self._here.run.name,
            restarts=generation,
            max_restarts=self._rendezvous.saved_in + self._replicas.max_restarts,
        )

    def _failure(self, missing: list[str]) -> JobError:
        replicas = self._replicas
        if not missing:
            cause, log = self._cause()
            problem = f"{cause}, and Replicas(max_restarts={replicas.max_restarts}) is used up."
            if replicas.max_restarts:
                problem += " The job gains less than it loses: no restart saved more training than it had to repeat."
            return JobError(f"{problem}\n{log}".rstrip())
        return JobError(
            f"{', '.join(missing)} did not {'come back' if self._rendezvous.generation else 'arrive'} within "
            f"{replicas.startup_timeout:g} s. Check the backend's quota and the job's events, "
            "or raise Replicas(startup_timeout=...)."
        )

    def _cause(self) -> tuple[str, str]:
        told = self._rendezvous.readiness()
        found = [(each.cause, each.log) for each in told if each.cause] + [
            (each.symptom, each.log) for each in told if each.symptom
        ]
        return found[0] if found else ("A replica was lost", "")
