"""Facts that all of a job's processes should know. Each is a file's name, so one listing reads them all."""

from __future__ import annotations

import enum
import secrets
from dataclasses import dataclass
from typing import Literal, cast, get_args

Limit = Literal["max_trials", "budget", "timeout"]
"""The limits of a search that can be raised while it runs."""


class Signal(enum.Enum):
    """A fact about the whole job."""

    FINISHED = "finished"
    """The outputs are written."""
    CANCELLED = "cancelled"
    """By `tfx-flock cancel`."""
    STOPPED = "stopped"
    """By the executor, which is giving up."""
    WRAP_UP = "wrap-up"
    """By `tfx-flock stop`."""
    TRAINED = "trained"
    EVALUATED = "evaluated"


@dataclass(frozen=True)
class Failed:
    """A process has failed."""

    process: str


@dataclass(frozen=True)
class Done:
    """A worker's `run_fn` has returned."""

    generation: int
    replica: str


@dataclass(frozen=True)
class Arrived:
    """A replica has started. Of two live replicas with one name, the one with the greater incarnation has the job."""

    replica: str
    incarnation: str = ""


@dataclass(frozen=True)
class Left:
    """A replica has finished."""

    replica: str


@dataclass(frozen=True)
class Replaced:
    """The executor has given this job up. Any replica of it that is still alive must end."""

    job: int


@dataclass(frozen=True)
class StopTrial:
    """The command `tfx-flock stop --trial`."""

    trial: str


@dataclass(frozen=True)
class Extend:
    """The command `tfx-flock extend`."""

    limit: Limit
    value: int


Fact = Signal | Failed | Done | Arrived | Left | Replaced | StopTrial | Extend


def spell(fact: Fact) -> str:
    match fact:
        case Signal():
            return fact.value
        case Failed():
            return f"failed.{fact.process}"
        case Done():
            return f"done.{fact.generation}.{fact.replica}"
        case Arrived():
            return f"arrived.{fact.replica}.{fact.incarnation}"
        case Left():
            return f"left.{fact.replica}"
        case Replaced():
            return f"replaced.{fact.job}"
        case StopTrial():
            return f"stop.{fact.trial}"
        case Extend():
            return f"extend.{fact.limit}.{fact.value}"


def parse(name: str) -> Fact | None:
    match name.split("."):
        case [word] if word in {signal.value for signal in Signal}:
            return Signal(word)
        case ["failed", process]:
            return Failed(process)
        case ["done", generation, replica] if generation.isdigit():
            return Done(int(generation), replica)
        case ["arrived", replica, *incarnation]:
            return Arrived(replica, *incarnation[:1])
        case ["left", replica]:
            return Left(replica)
        case ["replaced", job] if job.isdecimal():
            return Replaced(int(job))
        case ["stop", trial]:
            return StopTrial(trial)
        case ["extend", limit, value] if limit in get_args(Limit) and value.isdecimal():
            return Extend(cast(Limit, limit), int(value))
    return None


class Signals(frozenset[Fact]):
    """The facts that one listing has shown."""

    @property
    def failures(self) -> list[Failed]:
        return [fact for fact in self if isinstance(fact, Failed)]

    @property
    def is_aborted(self) -> bool:
        return Signal.CANCELLED in self or Signal.STOPPED in self or bool(self.failures)

    @property
    def has_model(self) -> bool:
        """Whether the chief's `run_fn` has returned, after which no loss of a replica matters."""
        return any(isinstance(fact, Done) and fact.replica == "chief" for fact in self)

    @property
    def present(self) -> set[str]:
        """The replicas that have arrived and not left."""
        return {fact.replica for fact in self if isinstance(fact, Arrived) and Left(fact.replica) not in self}

    def next_arrival(self, replica: str) -> Arrived:
        number = 1 + int(self._latest_incarnation(replica).partition("-")[0] or 0)
        return Arrived(replica, f"{number:06d}-{secrets.token_hex(4)}")

    def supersede(self, arrival: Arrived) -> bool:
        return self._latest_incarnation(arrival.replica) > arrival.incarnation

    def _latest_incarnation(self, replica: str) -> str:
        arrivals = (fact for fact in self if isinstance(fact, Arrived) and fact.replica == replica)
        return max((arrival.incarnation for arrival in arrivals), default="")
