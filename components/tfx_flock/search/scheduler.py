"""The one interface between the coordinator and the algorithms that decide what to try and when to stop."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tfx_flock.search.events import Declared, Event, Extended, Objective, Progressed, Proposed, Settled
from tfx_flock.search.ledger import Trial
from tfx_flock.search.space import Space


class Decision(str, enum.Enum):
    """A pruner's answer to a trial's progress."""

    CONTINUE = "continue"
    STOP = "stop"


@dataclass(frozen=True)
class Description:
    """What the journal records of a scheduler."""

    oracle: str
    objective: Objective
    space: Space
    seed: int
    max_trials: float | None


class Scheduler(Protocol):
    """The source of a search's decisions. One thread makes every call but `on_progress`, and those calls may be slow.

    tests/unit/test_schedulers.py holds each scheduler to these rules.
    """

    def describe(self) -> Description: ...

    def replay(self, history: Sequence[Event]) -> None:
        """Reaches the state that the scheduler had when these events had been written."""

    def suggest(self) -> Proposed | None:
        """None if there is nothing to try until another trial has ended."""

    def extend(self, max_trials: int) -> Extended:
        """Lets it suggest that many trials in all."""

    def on_declared(self, trial_id: str, declarations: Space) -> Declared:
        """Learns hyperparameters that a running trial has declared."""

    def on_progress(self, progress: Progressed) -> Decision:
        """Quick, and safe while another call runs. The same point of a trial always gets the same answer."""

    def on_result(self, trial: Trial) -> Settled:
        """Learns a trial's result, once. One that `repeats` another is only scored."""
