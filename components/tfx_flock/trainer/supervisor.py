"""Runs one training replica, in step with its peers, and restarts with them when one is lost."""

from __future__ import annotations

import time
from dataclasses import replace

from tfx_flock.cluster import Cluster, replica_name
from tfx_flock.errors import JobError
from tfx_flock.processes.children import Exit
from tfx_flock.runtime import gang
from tfx_flock.runtime.program import Ending
from tfx_flock.runtime.rendezvous import Rendezvous
from tfx_flock.runtime.supervision import Supervision
from tfx_flock.settings.work import Replicas
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.storage.notes import Readiness
from tfx_flock.storage.signals import Done, Signal
from tfx_flock.trainer import programs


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
    for _ in range(replicas.max_restarts + 1):
        # With no cluster, no strategy that `eval_fn` makes can wait for the training replicas.
        here.start("evaluator", programs.Evaluate(), {"TF_CONFIG": None, "CLUSTER_SPEC": None})
        while not (ended := here.step()):
            pass
        if ended[0].code == Ending.DONE:
            return
    raise JobError(f"The evaluator {ended[0]}, and has used up Replicas(max_restarts={replicas.max_restarts}).")


class _Member:
    def __init__(self, here: Supervision[TrainingPlan], cluster: Cluster, replicas: Replicas) -> None:
        self._here, self._cluster, self._replicas, self._name = here, cluster, replicas, cluster.name
        self._members = [
            replica_name(role, i) for role, hosts in cluster.addresses.items() for i in range(len(hosts))
        ] or ["chief"]
        limits = gang.Limits(replicas.max_restarts, replicas.startup_timeout)
        self._rendezvous = Rendezvous(here, here.run.gang(), self._name, self._members, limits)
        self._waiting_since: dict[tuple[object, ...], float] = {}

    def run(self) -> None:
        here, rendezvous = self._here, self._rendezvous
        readiness = Readiness(cause=f"{self._name} was restarted by the backend")
        while not here.is_finished:
            match rendezvous.advance(readiness):
                case gang.Launch(generation):
                    self._launch(generation)
                case gang.Fail(missing):
                    raise self._failure(list(missing))
            if self._cluster.is_chief and Done(rendezvous.generation, "chief") in here.signals and self._conclude():
                return
            ended = here.step()
            readiness = self._account_of(ended[0]) if ended else Readiness()

    def _account_of(self, ended: Exit) -> Readiness:
        log = self._here.end_of_log(self._name)
        if ended.code == Ending.PEER_LOST:
            return Readiness(symptom=f"{self._name} lost its peers", log=log)
        self._here.logs.add_line(self._name, what := f"{self._name} {ended}")
        # TensorFlow itself aborts a process whose peer has gone.
        return (
            Readiness(symptom=what, log=log) if "Terminating process because" in log else Readiness(cause=what, log=log)
        )

    def _launch(self, generation: int) -> None:
        replicas, has_peers = self._replicas, self._cluster.size > 1
        if generation and self._cluster.is_chief:
            text = f"{self._cause()[0]}; restart {generation} of {replicas.max_restarts}, from the last checkpoint"
            self._here.run.announce(f"restart-{generation}", text)
        env = {"TF_CONFIG": self._cluster.tf_config() if has_peers else None, "CLUSTER_SPEC": None}
        if replicas.parameter_servers:
            env["GRPC_FAIL_FAST"] = "use_caller"  # Or the chief would never hear that a server is gone.
        serves = replicas.parameter_servers and not self._cluster.is_chief
        self._here.start(
            self._name, programs.Serve() if serves else programs.Train(generation), env, has_peers=has_peers
        )

    def _failure(self, missing: list[str]) -> JobError:
        replicas = self._replicas
        if not missing:
            cause, log = self._cause()
            return JobError(f"{cause}, and Replicas(max_restarts={replicas.max_restarts}) is used up.\n{log}".rstrip())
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

    def _conclude(self) -> bool:
        """Finishes the job once the other workers, and then the evaluator, have finished too."""
        here, replicas, generation = self._here, self._replicas, self._rendezvous.generation
        trainers = ["chief"] if replicas.parameter_servers else self._members
        late = [name for name in trainers if Done(generation, name) not in here.signals]
        evaluated = 0
        if not late and replicas.evaluator and Signal.EVALUATED not in here.signals:
            if Signal.TRAINED not in here.signals:
                here.run.signal(Signal.TRAINED)
            late, evaluated = ["evaluator"], len(here.run.evaluated_checkpoints())
            time.sleep(here.run.place.poll_seconds)
        if not late:
            here.run.signal(Signal.FINISHED)
            here.run.checkpoints.clear()
            return True
        waited = time.monotonic() - self._waiting_since.setdefault((generation, *late, evaluated), time.monotonic())
        if waited > replicas.startup_timeout:
            raise JobError(
                f"The chief has finished, and has waited {replicas.startup_timeout:g} s for {', '.join(late)}. "
                "Every worker must make the same calls, saving included. "
                "If it is only slow, raise Replicas(startup_timeout=...)."
            )
        return False
