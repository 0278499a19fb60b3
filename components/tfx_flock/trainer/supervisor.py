"""Runs one training replica, in step with its peers, and restarts with them when one is lost."""

from __future__ import annotations

import os
import signal
from dataclasses import replace

from tfx_flock import frameworks
from tfx_flock.cluster import REDUCTION_VARIABLE, Cluster, replica_name
from tfx_flock.errors import JobError
from tfx_flock.processes import resources
from tfx_flock.processes.children import Exit
from tfx_flock.runtime import gang, gpus, stalls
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
            {**_threads(), "TF_CONFIG": None, "CLUSTER_SPEC": None},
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


def _threads() -> dict[str, str]:
    return resources.divide_this_machine(1)[0]


class _Member:
    """The supervisor of one replica in a training job's gang."""

    def __init__(self, here: Supervision[TrainingPlan], cluster: Cluster, replicas: Replicas) -> None:
        self._here, self._cluster, self._replicas, self._name = here, cluster, replicas, cluster.name
        self._members = [
            replica_name(role, i) for role, hosts in cluster.addresses.items() for i in range(len(hosts))
        ] or ["chief"]
        limits = gang.Limits(replicas.max_restarts, replicas.startup_timeout)
        self._rendezvous = Rendezvous(here, here.run.gang(), self._name, self._members, limits)
        self._watch: StallWatch | None = None
        self._all_reduces = cluster.size > 1 and not replicas.parameter_servers
        self._gpus = gpus.identities({}) if self._all_reduces else []

    def run(self) -> None:
        try:
            self._train()
            trainers = ["chief"] if self._replicas.parameter_servers else self._members
            ending.see_out(self._here, self._name, trainers, self._rendezvous.generation)
        except SystemExit:
            self._here.pass_on_notice([self._name])
            raise

    def _train(self) -> None:
        here = self._here
        readiness = Readiness(cause=f"{self._name} was restarted by the backend")
        while not (here.is_finished or here.signals.has_model):
            match self._rendezvous.advance(replace(readiness, gpus=self._gpus)):
                case gang.Launch(generation):
                    self._launch(generation)
                case gang.Fail(missing):
                    raise self._failure(list(missing))
            ended = here.step()
            if self._name in here.children and here.has_reached(self._name, Milestone.CLOSING):
                here.expect_news()
            readiness = self._account_of(ended[0]) if ended else Readiness()
            if self._watch and self._name in here.children and not here.signals.has_model:
                self._check_for_stall(self._watch)

    def _check_for_stall(self, watch: StallWatch) -> None:
        replicas, generation = self._replicas, self._rendezvous.generation
        done = [name for name in self._members if Done(generation, name) in self._here.signals]
        limit, setting = replicas.stall_timeout, _STALL_SETTING
        if done and replicas.startup_timeout < limit:
            limit, setting = replicas.startup_timeout, "Replicas(startup_timeout=...)"
        if stacks := watch.check(limit):
            hint = f"run_fn has returned on {', '.join(done)}. Every worker must make the same calls, saving included. "
            raise JobError(f"{hint if done else ''}The job {stalls.account(limit, setting, stacks)}")

    def _account_of(self, ended: Exit) -> Readiness:
        log = self._here.end_of_log(self._name)
        if ended.code == Ending.PEER_LOST:
            return Readiness(symptom=f"{self._name} lost its peers", log=log)
        if ended.code == Ending.ON_NOTICE:
            return Readiness(symptom="A replica was told to stop (SIGTERM)")
        self._here.logs.add_line(self._name, what := f"{self._name} {ended}")
        is_symptom = ended.code != -signal.SIGKILL and frameworks.is_lost_peer(log)
        return Readiness(symptom=what, log=log) if is_symptom else Readiness(cause=what, log=log)

    def _launch(self, generation: int) -> None:
        replicas, has_peers = self._replicas, self._cluster.size > 1
        if generation and self._cluster.is_chief:
            count = f"{generation - self._rendezvous.saved_in} of {replicas.max_restarts}"
            text = f"{self._cause()[0]}; restart {count} since the last checkpoint"
            self._here.run.announce(f"restart-{generation}", text)
        env = {**_threads(), **frameworks.environment(self._cluster)}
        if not os.environ.get(REDUCTION_VARIABLE):  # Its plugin has no other way to learn the servers' addresses.
            env["CLUSTER_SPEC"] = None
        if self._all_reduces:
            env |= gpus.collective_environment(
                [each.gpus for each in self._rendezvous.readiness()] if self._gpus else []
            )
        serves = replicas.parameter_servers and not self._cluster.is_chief
        program = Program(f"{_WORK}:serve") if serves else Program(f"{_WORK}:train", (generation,))
        pid = self._here.start(self._name, program, env, has_peers=has_peers)
        shortest = min(replicas.stall_timeout, replicas.startup_timeout)
        self._watch = StallWatch(self._here, self._name, pid, self._members, shortest)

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
