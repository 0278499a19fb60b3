"""Carries a gang's decisions out, through an object store: a member joins by writing `GENERATION.NAME`."""

from __future__ import annotations

import time
from collections.abc import Sequence

from tfx_flock.cluster import Cluster
from tfx_flock.frameworks import placement
from tfx_flock.processes import resources
from tfx_flock.runtime import gang
from tfx_flock.runtime.program import PlanT
from tfx_flock.runtime.supervision import Supervision
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Note, Readiness, Timed
from tfx_flock.storage.polling import EXPECTANT_SECONDS, Backoff
from tfx_flock.storage.stores.base import Unavailable

_SAVED = "saved"


def note_progress(place: Location, generation: int) -> None:
    """In the same listing as the members, so that all who see the next generation whole see this too."""
    Note(place / f"{generation}.{_SAVED}", Timed).write(Timed())


def progress(place: Location) -> int:
    """How many generations have saved work."""
    return sum(name.endswith(f".{_SAVED}") for name in place.names())


class Rendezvous:
    """One member's link to its gang. `me` is also the name of this member's process."""

    def __init__(
        self, supervision: Supervision[PlanT], place: Location, me: str, members: Sequence[str], limits: gang.Limits
    ) -> None:
        self._children, self._look_at_signals = supervision.children, supervision.look
        self._place, self._me, self._members = place, me, members
        self.processes = [me]
        """This member's, which all stop together."""
        self._gang = gang.Gang(me, members, limits, lambda: time.monotonic() - self._seconds_blind)
        self._joined: dict[int, set[str]] = {}
        self._looks, self._signal_looks = Backoff(place, EXPECTANT_SECONDS), supervision.looks
        self._was_running, self._seconds_blind, self._in_time = False, 0.0, limits.startup_timeout / 3

    @property
    def generation(self) -> int:
        return self._gang.generation

    @property
    def saved_in(self) -> int:
        return max((generation for generation, names in self._joined.items() if _SAVED in names), default=0)

    def advance(self, readiness: Readiness) -> gang.Launch | gang.Fail | None:
        """Leaves the other decisions to the caller. `readiness` is what to tell the others, should this rejoin."""
        is_running = self._me in self._children
        # A running process hears of a lost peer from its library, and ends.
        self._looks.longest = min(self._signal_looks.longest if is_running else EXPECTANT_SECONDS, self._in_time)
        if self._looks.take() or self._was_running > is_running:
            self._look(may_fail=is_running)
        self._was_running = is_running
        decision = self._gang.decide(gang.Observation(self._joined, is_running, self.saved_in))
        if isinstance(decision, gang.Rejoin):
            self._children.stop(self.processes, grace=0)  # With a peer gone, it could save nothing.
            began = time.monotonic()
            self._look_at_signals()  # A replica that has been replaced must not unsettle its replacement.
            self._note(self._me).write(readiness)
            self._seconds_blind += time.monotonic() - began
            self._looks.hurry()
            self._was_running = False
        self._was_running |= isinstance(decision, gang.Launch)
        return decision if isinstance(decision, gang.Launch | gang.Fail) else None

    def readiness(self, count: int | None = None) -> list[Readiness]:
        """What the members that are present, or the first `count`, told on joining this generation."""
        present = [member for member in self._members if member in self._joined.get(self.generation, ())]
        return [self._note(member).read() or Readiness() for member in present[:count]]

    def _note(self, member: str) -> Note[Readiness]:
        return Note(self._place / f"{self.generation}.{member}", Readiness)

    def _look(self, may_fail: bool) -> None:
        """The time that an outage takes is no member's lateness."""
        began = time.monotonic()
        try:
            names = (self._place.within(0) if may_fail else self._place).names()
        except Unavailable:
            if not may_fail:
                raise
            return
        self._seconds_blind += time.monotonic() - began
        for name in names:
            generation, _, member = name.partition(".")
            self._joined.setdefault(int(generation), set()).add(member)


def meeting_place(cluster: Cluster, ports: resources.Ports) -> Readiness:
    """Where the others could meet a member that runs on this replica."""
    listed = cluster.addresses[cluster.role][cluster.index] if cluster.size > 1 else "127.0.0.1:"
    host = resources.own_address(listed.rpartition(":")[0])
    return Readiness(host=host, ports={name: ports.take() for name in placement.PORTS})
