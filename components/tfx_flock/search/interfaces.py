"""What the chief needs from the algorithms that it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from tfx_flock.search.journal import Event
from tfx_flock.search.ledger import Space, Trial


class Oracle(Protocol):
    """Decides what to try. One thread makes every call, and a call may be slow."""

    def describe(self) -> dict[str, Any]:
        """The fields of an `opened` event: `signature`, `seed` and `max_trials`."""

    def replay(self, events: Sequence[Event]) -> None:
        """Reaches the state that the oracle had when these events had been written."""

    def propose(self) -> Event | None:
        """A `proposed` event, or None if there is nothing to try until another trial has ended."""

    def declare(self, trial_id: str, space: Space) -> Event:
        """Learns hyperparameters that a running trial has declared. Returns a `declared` event."""

    def settle(self, trial: Trial) -> Event:
        """Learns a trial's result, once.

        Returns a `settled` event, whose `spent` lists the trials whose files nothing can need any more.
        """


class Pruner(Protocol):
    def should_prune(self, trial_id: str, step: int, value: float) -> bool:
        """Gives the same answer whenever it is asked about the same step."""

    def forget(self, trial_id: str, completed: bool) -> None:
        """The trial will report no more."""
