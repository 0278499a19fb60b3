"""The pruner `"auto"`: every report is a rung, and every trial is a rival, also one that was stopped sooner."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from dataclasses import dataclass, field

import keras_tuner
import numpy as np

from tfx_flock.schedulers.asha import Asha
from tfx_flock.schedulers.pruning import Pruning
from tfx_flock.search import events
from tfx_flock.search.confirming import FINALISTS
from tfx_flock.search.events import TrialStatus
from tfx_flock.search.rungs import Rungs
from tfx_flock.search.scheduler import Scheduler
from tfx_flock.settings.work import Search

_KEEP, _POWER = 0.6, 1.3
"""After n rungs, the best `_KEEP / n ** _POWER` of all trials go on."""
_TRIALS_FOR_EACH_FREE_RUNG, _MOST_FREE_SHARE = 15, 0.2
"""The sampler soon finds the fast starters, and then first epochs tell little. So later trials are judged later."""
_MOST_RUNGS = 200
"""A loop that reports each batch is judged no sooner than one that reports this often."""


def auto(inner: Scheduler, oracle: keras_tuner.Oracle, search: Search) -> Scheduler:
    return (Race if Rungs.of(search).is_race else Asha)(inner, oracle, search)


class _Rivals:
    """Each trial's best cost so far, at every position of one fit. An entry holds from its start until its end."""

    def __init__(self) -> None:
        self._starts, self._ends, self._costs = array("d"), array("d"), array("d")

    def add(self, position: float, cost: float, replaces: int | None) -> int:
        if replaces is not None:
            self._ends[replaces] = position
        self._starts.append(position)
        self._ends.append(math.inf)
        self._costs.append(cost)
        return len(self._costs) - 1

    def limit(self, entry: int, least: float) -> None:
        self._costs[entry] = max(self._costs[entry], least)

    def count_ahead(self, position: float, cost: float) -> int:
        starts, ends, costs = map(np.frombuffer, (self._starts, self._ends, self._costs))
        return int(np.count_nonzero((costs < cost) & (starts <= position) & (position < ends)))


@dataclass
class _Runner:
    """One trial that has not ended."""

    number: int
    furthest: float = 0.0
    fit: str = ""
    latest: float = math.inf
    rivals: _Rivals | None = None
    best: float = math.inf
    """Among those rivals. Lower is better."""
    entered: float = math.inf
    entry: int | None = None
    entries: list[tuple[str, _Rivals, int]] = field(default_factory=list)


class Race(Pruning):
    """A trial is judged only where it has not been before, so a second fold does not face the early tests again."""

    def __init__(self, inner: Scheduler, oracle: keras_tuner.Oracle, search: Search) -> None:
        super().__init__(inner, oracle, search)
        self._runners: dict[str, _Runner] = {}
        self._rivals: dict[tuple[str, float | None], _Rivals] = defaultdict(_Rivals)
        self._fewest = FINALISTS if search.confirm else 1
        self._trials, self._nearest, self._furthest = 0, math.inf, 0.0

    def should_stop(self, progress: events.Progressed) -> bool:
        runner, position = self._note(progress), progress.position
        if position <= runner.furthest:
            return False
        runner.furthest = position
        self._nearest, self._furthest = min(self._nearest, position), max(self._furthest, position)
        spacing = max(self._nearest, self._furthest / _MOST_RUNGS)
        first_rung = min(1 + runner.number // _TRIALS_FOR_EACH_FREE_RUNG, _MOST_FREE_SHARE * self._furthest // spacing)
        if (rung := round(position / spacing, 6)) < max(1, first_rung):
            return False
        assert runner.rivals is not None
        if runner.best < runner.entered:
            runner.entered, runner.entry = runner.best, runner.rivals.add(position, runner.best, runner.entry)
            runner.entries.append((progress.fit, runner.rivals, runner.entry))
        places = max(self._fewest, _KEEP * self._trials / rung**_POWER)
        return math.isinf(runner.best) or runner.rivals.count_ahead(position, runner.best) >= places

    def forget(self, settled: events.Settled) -> None:
        """A lead that has come to nothing could keep all others from the end, so it is taken back."""
        runner, score = self._runners.pop(settled.trial), self.objective.cost(settled.score or 0.0)
        if settled.status is TrialStatus.COMPLETED:
            is_scored_by_its_end = math.isclose(score, runner.latest, rel_tol=1e-6)
            for fit, rivals, entry in runner.entries:
                if is_scored_by_its_end and fit == runner.fit:
                    rivals.limit(entry, runner.latest)
        elif settled.status is not TrialStatus.PRUNED or math.isinf(runner.best):
            for _, rivals, entry in runner.entries:
                rivals.limit(entry, math.inf)

    def _note(self, progress: events.Progressed) -> _Runner:
        if progress.trial not in self._runners:
            self._runners[progress.trial] = _Runner(self._trials)
            self._trials += 1
        # A score from inside an epoch is of a few rows, and compares only with those from the same step.
        rivals = self._rivals[progress.fit, progress.position if progress.is_inside_epoch else None]
        if (runner := self._runners[progress.trial]).rivals is not rivals:
            runner.rivals, runner.best, runner.entered, runner.entry = rivals, math.inf, math.inf, None
        runner.fit, runner.latest = progress.fit, self.objective.cost(progress.value)
        runner.best = min(runner.best, runner.latest)
        return runner
