"""When processes that must start together start, stop and give up. No I/O, and an injected clock.

Each start is a generation. A member that runs nothing joins one, and when all have, they start. A member that
loses its process joins the next generation, which tells the rest to follow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

LAST_WORDS_SECONDS = 2.0
"""A process whose own error has upset its peers gets this long to report it."""
CAUSE_SECONDS = 30.0
"""With no restart left, how long to wait for the member that knows why."""


@dataclass(frozen=True)
class Observation:
    """What a member can see of its gang."""

    joined: Mapping[int, Collection[str]]
    """The members that have joined each generation."""
    is_running: bool
    """Whether this member's process is."""
    saved_in: int = 0
    """The latest generation that got far enough to save its work. Only the restarts since then count."""


@dataclass(frozen=True)
class Wait:
    """The decision to do nothing yet."""


@dataclass(frozen=True)
class Launch:
    """The decision to start this member's process."""

    generation: int


@dataclass(frozen=True)
class Rejoin:
    """The decision to stop the process if it runs, and then to join this generation."""

    generation: int


@dataclass(frozen=True)
class Fail:
    """The decision to fail the job."""

    missing: Sequence[str] = ()
    """The members that never came. If none, the restarts are used up."""


@dataclass(frozen=True)
class Limits:
    """How often a gang may restart, and how long it waits for a member."""

    max_restarts: float = math.inf
    startup_timeout: float = math.inf


class Gang:
    """The processes that must start together, as one member sees them."""

    def __init__(self, me: str, members: Sequence[str], limits: Limits, clock: Callable[[], float]) -> None:
        self._me, self._members, self._limits, self._clock = me, members, limits, clock
        self.generation = -1
        self._has_launched = False
        self._joined_at = 0.0
        self._superseded_at: float | None = None

    def decide(self, seen: Observation) -> Wait | Launch | Rejoin | Fail:
        """The caller must carry out each decision before it asks for the next."""
        now, latest = self._clock(), max(seen.joined, default=0)
        if self.generation < 0 or (self._has_launched and not seen.is_running):
            return self._rejoin(seen)
        if latest > self.generation:
            self._superseded_at = now if self._superseded_at is None else self._superseded_at
            return Wait() if seen.is_running and now - self._superseded_at <= LAST_WORDS_SECONDS else self._rejoin(seen)
        if self._has_launched:
            return Wait()
        missing = [member for member in self._members if member not in seen.joined.get(self.generation, ())]
        waited = now - self._joined_at
        if self.generation - seen.saved_in > self._limits.max_restarts and (not missing or waited > CAUSE_SECONDS):
            return Fail()
        if missing:
            return Fail(missing) if waited > self._limits.startup_timeout else Wait()
        self._has_launched = True
        return Launch(self.generation)

    def _rejoin(self, seen: Observation) -> Rejoin:
        latest = max(seen.joined, default=0)
        self.generation = latest + (self._me in seen.joined.get(latest, ()))
        self._has_launched, self._joined_at, self._superseded_at = False, self._clock(), None
        return Rejoin(self.generation)
