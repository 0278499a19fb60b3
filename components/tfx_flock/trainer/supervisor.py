"""Runs one training replica, in step with its peers, and restarts with them when one is lost."""

from __future__ import annotations

import time
from dataclasses import replace

from tfx_flock.cluster import Cluster, replica_name
from tfx_flock.errors import JobError
from tfx_flock.processes.children import Exit
from tfx_flock.settings.work import Replicas
from tfx_flock.steps import logs
from tfx_flock.steps.machine import Machine
from tfx_flock.steps.rendezvous import Rendezvous
from tfx_flock.steps.task import Ending
from tfx_flock.storage import Location

_TASKS = "tfx_flock.trainer.tasks"
_LAST_WORDS_SECONDS = 2.0
"""A process whose own error has upset its peers gets this long to report it."""


def supervise(machine: Machine) -> None:
    plan, cluster = machine.invocation.plan, machine.cluster
    replicas = Replicas.from_json(plan["replicas"])
    if not replicas.parameter_servers:
        # Vertex lists a Reduction Server pool where parameter servers would be.
        cluster = replace(cluster, addresses={role: hosts for role, hosts in cluster.addresses.items() if role != "ps"})
    if plan["borrows_evaluator"]:
        cluster = cluster.with_evaluator()
    if cluster.role == "evaluator":
        _evaluate(machine, replicas)
        return
    expected = replicas.workers + replicas.parameter_servers
    if cluster.size != expected:
        raise JobError(f"The job should have {expected} replicas, but TF_CONFIG or CLUSTER_SPEC lists {cluster.size}.")
    _Member(machine, cluster, replicas).run()


def _evaluate(machine: Machine, replicas: Replicas) -> None:
    for _ in range(replicas.max_restarts + 1):
        # With no cluster, no strategy that `eval_fn` makes can wait for the training replicas.
        machine.start("evaluator", f"{_TASKS}:evaluate", {"TF_CONFIG": None, "CLUSTER_SPEC": None})
        while not (ended := machine.step()):
            pass
        if ended[0].code == Ending.DONE:
            return
    raise JobError(f"The evaluator {ended[0]}, and has used up Replicas(max_restarts={replicas.max_restarts}).")


class _Member:
    def __init__(self, machine: Machine, cluster: Cluster, replicas: Replicas) -> None:
        self._machine, self._cluster, self._replicas = machine, cluster, replicas
        self._name = cluster.name
        self._members = [
            replica_name(role, i) for role, hosts in cluster.addresses.items() for i in range(len(hosts))
        ] or ["chief"]
        self._rendezvous = Rendezvous(machine.run.place / "group", self._name, self._members)
        self._waiting_since: dict[tuple[object, ...], float] = {}

    def run(self) -> None:
        machine, rendezvous = self._machine, self._rendezvous
        rendezvous.join({"cause": f"{self._name} was restarted by the backend"})
        while True:
            ended = machine.step()
            if machine.is_finished:
                return
            generation = rendezvous.generation
            if ended:
                self._rejoin(ended[0])
            elif rendezvous.is_superseded():
                if self._name not in machine.children or self._waited("stop", generation) > _LAST_WORDS_SECONDS:
                    machine.children.stop([self._name])
                    rendezvous.join({})
            elif self._name not in machine.children:
                self._start_when_all_are_ready()
            elif self._cluster.is_chief and f"done.{generation}.chief" in machine.signals and self._conclude():
                return

    def _rejoin(self, ended: Exit) -> None:
        log = logs.tail(Location.of(self._machine.logs.path(self._name)))
        if ended.code == Ending.PEER_LOST:
            self._rendezvous.join({"symptom": f"{self._name} lost its peers", "log": log})
        else:
            self._machine.logs.add_line(self._name, f"{self._name} {ended}")
            # TensorFlow itself aborts a process whose peer has gone.
            is_symptom = "Terminating process because" in log
            self._rendezvous.join({"symptom" if is_symptom else "cause": f"{self._name} {ended}", "log": log})

    def _start_when_all_are_ready(self) -> None:
        rendezvous, replicas = self._rendezvous, self._replicas
        generation, missing = rendezvous.generation, rendezvous.missing()
        waited = time.monotonic() - rendezvous.joined_at
        if generation > replicas.max_restarts and (not missing or waited > 30):
            cause, log = self._cause()
            raise JobError(f"{cause}, and Replicas(max_restarts={replicas.max_restarts}) is used up.\n{log}".rstrip())
        if missing and waited > replicas.startup_timeout:
            raise JobError(
                f"{', '.join(missing)} did not {'come back' if generation else 'arrive'} within "
                f"{replicas.startup_timeout:g} s. Check the backend's quota and the job's events, "
                "or raise Replicas(startup_timeout=...)."
            )
        if missing:
            return
        if generation and self._cluster.is_chief:
            text = f"{self._cause()[0]}; restart {generation} of {replicas.max_restarts}, from the last checkpoint"
            self._machine.run.notice(f"restart-{generation}", text)
        serves = bool(replicas.parameter_servers) and not self._cluster.is_chief
        has_peers = self._cluster.size > 1
        env = {"TF_CONFIG": self._cluster.tf_config() if has_peers else None, "CLUSTER_SPEC": None}
        if replicas.parameter_servers:
            env["GRPC_FAIL_FAST"] = "use_caller"  # Or the chief would never hear that a server is gone.
        entry = f"{_TASKS}:{'serve' if serves else 'train'}"
        self._machine.start(self._name, entry, env, has_peers=has_peers, generation=generation)

    def _cause(self) -> tuple[str, str]:
        notes = self._rendezvous.notes().values()
        found = [(note[key], note.get("log", "")) for key in ("cause", "symptom") for note in notes if key in note]
        return found[0] if found else ("A replica was lost", "")

    def _conclude(self) -> bool:
        """Finishes the job once the other workers, and then the evaluator, have finished too."""
        machine, replicas, generation = self._machine, self._replicas, self._rendezvous.generation
        trainers = ["chief"] if replicas.parameter_servers else self._members
        late = [name for name in trainers if f"done.{generation}.{name}" not in machine.signals]
        evaluated = 0
        if not late and replicas.evaluator and "evaluated" not in machine.signals:
            if "trained" not in machine.signals:
                machine.run.signal("trained")
            late, evaluated = ["evaluator"], len((machine.run.place / "evaluations").names())
            time.sleep(machine.run.place.poll_seconds)
        if not late:
            machine.run.signal("finished")
            for checkpoint in (machine.run.place / "checkpoints").files():
                checkpoint.delete()
            return True
        if self._waited(generation, *late, evaluated) > replicas.startup_timeout:
            raise JobError(
                f"The chief has finished, and has waited {replicas.startup_timeout:g} s for {', '.join(late)}. "
                "Every worker must make the same calls, saving included. "
                "If it is only slow, raise Replicas(startup_timeout=...)."
            )
        return False

    def _waited(self, *what: object) -> float:
        return time.monotonic() - self._waiting_since.setdefault(what, time.monotonic())
