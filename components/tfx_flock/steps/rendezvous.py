"""Lets processes that must start together do so, again and again, through an object store.

Each start is a generation. A member that is ready for one writes `GENERATION.NAME`. When all have,
they start. A member that loses its process joins the next generation, which tells the rest to follow.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from tfx_flock.storage import Location


class Rendezvous:
    def __init__(self, place: Location, me: str, members: Sequence[str]) -> None:
        self._place, self._me, self._members = place, me, members
        self._present: dict[int, set[str]] = {}
        self._next_look = 0.0
        self.generation = -1
        self.joined_at = 0.0

    def join(self, note: dict[str, Any]) -> None:
        """Says that this member runs nothing and is ready, leaving `note` for the others."""
        self._look(force=True)
        latest = max(self._present, default=0)
        self.generation = latest + (self._me in self._present.get(latest, ()))
        (self._place / f"{self.generation}.{self._me}").write_json(note)
        self.joined_at = time.monotonic()
        self._look(force=True)

    def is_superseded(self) -> bool:
        self._look()
        return max(self._present, default=0) > self.generation

    def missing(self) -> list[str]:
        self._look()
        return [member for member in self._members if member not in self._present.get(self.generation, ())]

    def notes(self) -> dict[str, dict[str, Any]]:
        """What the members that are present wrote on joining this generation."""
        present = [member for member in self._members if member not in self.missing()]
        return {member: (self._place / f"{self.generation}.{member}").read_json() for member in present}

    def _look(self, force: bool = False) -> None:
        if force or time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + self._place.poll_seconds
            for name in self._place.names():
                generation, _, member = name.partition(".")
                self._present.setdefault(int(generation), set()).add(member)
