"""Asynchronous successive halving (Li et al., 2020), in the form that stops trials and never pauses one."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass, field

import keras_tuner

from tfx_flock.schedulers.pruning import Pruning
from tfx_flock.search import events
from tfx_flock.search.scheduler import Scheduler
from tfx_flock.settings.work import Search


@dataclass
class _Climb:
    """One trial's way up the rungs."""

    fit: str = ""
    best: float = math.inf
    """In that fit, as keras-tuner scores a fit by its best epoch. Lower is better."""
    rung: float = -math.inf
    cost: float = math.inf
    """At that rung, where it is one of `rivals`."""
    rivals: list[float] = field(default_factory=list)


class Asha(Pruning):
    """A trial meets each rung once, so that a second execution or fold does not put it to the early tests again.

    One that passed a rung for want of rivals is stopped once they have come, unless it has pulled ahead of them all.
    """

    def __init__(self, inner: Scheduler, oracle: keras_tuner.Oracle, search: Search) -> None:
        super().__init__(inner, oracle, search)
        self._climbs: dict[str, _Climb] = defaultdict(_Climb)
        self._costs: dict[tuple[str, int], list[float]] = defaultdict(list)
        self._records: dict[str, float] = defaultdict(lambda: math.inf)

    def should_stop(self, progress: events.Progressed) -> bool:
        climb, is_number = self._climbs[progress.trial], math.isfinite(progress.value)
        cost = self.objective.cost(progress.value)
        if progress.fit != climb.fit:
            climb.fit, climb.best = progress.fit, math.inf
        if not progress.is_inside_epoch:  # Such a score is of a few rows, and no epoch's.
            climb.best = min(climb.best, cost)
            self._records[climb.fit] = min(self._records[climb.fit], cost)
        if (rung := self.rungs.reached_by(progress.position)) is not None and rung > climb.rung:
            climb.rung, climb.rivals = rung, self._costs[progress.fit, rung]
            climb.cost = min(cost, climb.best) if is_number else cost
            bisect.insort(climb.rivals, climb.cost)
            return not is_number or self._is_outranked(climb)
        holds_record = math.isfinite(climb.best) and climb.best <= self._records[climb.fit]
        return bool(climb.rivals) and self._is_outranked(climb) and not holds_record

    def forget(self, settled: events.Settled) -> None:
        del self._climbs[settled.trial]

    def _is_outranked(self, climb: _Climb) -> bool:
        return climb.cost > climb.rivals[max(0, len(climb.rivals) // self.rungs.factor - 1)]
