"""Puts running, pruned, failed and completed trials in one order, with a doubt for each that has not run in full."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass

import numpy as np

from tfx_flock.schedulers.encoding import Array
from tfx_flock.search.events import Objective, Progressed, Settled, TrialStatus


@dataclass(slots=True)
class _Standing:
    """What is known of one trial."""

    fit: str = ""
    fits: float = 0
    """How many it has reached. Each may be on a scale of its own, so a trial that has reached more ranks ahead."""
    cost: float = math.inf
    position: float = 0.0
    """The furthest. It is infinite once the trial has run to its end."""
    is_inside_epoch: bool = False


class Ranking:
    """All trials that have a value. `on_progress` may be called from another thread."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._lock = objective, threading.Lock()
        self._standings: dict[str, _Standing] = {}
        self._nearest, self._furthest, self._most_fits = math.inf, 0.0, 1.0

    def on_progress(self, progress: Progressed) -> None:
        with self._lock:
            standing = self._standings.setdefault(progress.trial, _Standing())
            if progress.position <= standing.position:  # A further fold, or an attempt that has started again.
                return
            is_new_fit = progress.fit != standing.fit or not standing.fits
            best = math.inf if is_new_fit or standing.is_inside_epoch else standing.cost
            standing.fit, standing.fits = progress.fit, standing.fits + is_new_fit
            standing.cost = min(best, self._objective.cost(progress.value))
            standing.position, standing.is_inside_epoch = progress.position, progress.is_inside_epoch
            self._nearest, self._furthest = (
                min(self._nearest, standing.position),
                max(self._furthest, standing.position),
            )
            self._most_fits = max(self._most_fits, standing.fits)

    def on_result(self, settled: Settled) -> None:
        with self._lock:
            if settled.status is TrialStatus.COMPLETED:
                cost = self._objective.cost(settled.score or 0.0)
                self._standings[settled.trial] = _Standing(fits=math.inf, cost=cost, position=math.inf)
            elif settled.status is not TrialStatus.PRUNED:
                self._standings[settled.trial] = _Standing(position=math.inf)

    def trials(self) -> tuple[list[str], Array, Array]:
        """Their ids, their places from the best, which ties share, and the variance to add to each one's noise."""
        with self._lock:
            known = {name: (s.fits, s.cost, s.position) for name, s in self._standings.items() if s.position}
            most_fits, nearest, furthest = self._most_fits, self._nearest, self._furthest
        fits, costs, positions = np.array(list(known.values())).reshape(len(known), 3).T
        behind = np.where(np.isinf(costs), math.inf, most_fits - np.minimum(fits, most_fits))
        places = np.unique(np.column_stack([behind, costs]), axis=0, return_inverse=True)[1].ravel()
        doubts = nearest / positions if furthest else np.zeros(len(known))
        return list(known), places, doubts
