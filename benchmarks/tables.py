"""Tables of learning curves, and a search on one of them under a simulated clock. It needs only NumPy."""

import heapq
import json
import math
from dataclasses import dataclass

import numpy as np

SHARE, CUT_OFF = 1 / 7, 1 / 4
"""Of the budget: when the published point is judged, and when a search counts as no faster than random search."""


class Table:
    """One `.npz` file. Lower is better."""

    def __init__(self, file):
        with np.load(file) as data:
            self.x, self.y, self.length, self.epoch_cost = (data[key] for key in ("x", "y", "length", "epoch_cost"))
            self.meta = json.loads(str(data["meta"]))
        self.name, self.family, self.space = file.stem, file.stem.partition("_")[0], self.meta["space"]
        self.best = np.where(np.isnan(self.y), np.inf, self.y).min(axis=1)
        self.full_trial = float(np.mean(self.length * self.epoch_cost))
        self.names = [axis["name"] for axis in self.space]
        self.places = np.array([self.place(row) for row in self.x])

    def budget(self, start_epochs):
        return self.meta["budget_trials"] * (self.full_trial + start_epochs * float(self.epoch_cost.mean()))

    def place(self, values):
        """In the unit cube, on each hyperparameter's own scale."""

        def scaled(axis, value):
            if options := axis.get("values"):
                return int(np.argmin(np.abs(np.array(options) - value))) / max(1, len(options) - 1)
            low, high, value = (math.log(v) if axis["log"] else v for v in (axis["low"], axis["high"], value))
            return (value - low) / (high - low)

        return [scaled(axis, value) for axis, value in zip(self.space, values, strict=True)]

    def values(self, row):
        def typed(axis, value):
            if axis.get("values"):
                return min(options_of(axis), key=lambda option: abs(option - value))
            return min(max(round(value) if axis["type"] == "int" else float(value), axis["low"]), axis["high"])

        return {axis["name"]: typed(axis, value) for axis, value in zip(self.space, self.x[row], strict=True)}

    def nearest(self, values, rows):
        place = self.place([values[name] for name in self.names])
        return int(rows[np.argmin(np.square(self.places[rows] - place).sum(axis=1))])

    def target(self, start_epochs, seeds=200):
        """The median, over seeds, of the best value that random search completes within the budget."""
        bests, costs = [], (self.length + start_epochs) * self.epoch_cost
        for seed in range(seeds):
            order = np.random.default_rng(seed).permutation(len(self.best))
            count = np.searchsorted(np.cumsum(costs[order]), self.budget(start_epochs), "right")
            bests.append(self.best[order[: max(1, count)]].min())
        return float(np.median(bests))

    def regret(self, row):
        """Its place between the best row, at 0, and the median row, at 1."""
        return min(1.0, float((self.best[row] - self.best.min()) / (np.median(self.best) - self.best.min())))


def options_of(axis):
    options = axis["values"]
    return options if all(type(option) is int for option in options) else [*map(float, options)]


@dataclass
class Run:
    """One trial of a simulated search."""

    row: int
    worker: int
    epoch: int = 0
    best: float = math.inf


class Simulation:
    """Drives a contestant, which has three methods, and may have `published`.

    `start(worker)` gives a row, or None. `goes_on(run, value)` hears each epoch, and `end(run, is_completed)` the end.
    """

    def __init__(self, table, make_contestant, workers, seed, start_epochs):
        self.table, self.workers, self.seed, self.start_epochs = table, workers, seed, start_epochs
        self.chance = np.random.default_rng(seed)
        self.now, self.best_completed, self.runs = 0.0, math.inf, []
        self._order, self._is_untried = self.chance.permutation(len(table.best)), np.ones(len(table.best), bool)
        self._running, self._due = {}, []
        self.contestant = make_contestant(self)

    def untried(self):
        """In a random order that stays the same."""
        return self._order[self._is_untried[self._order]]

    def run(self, until, is_done=lambda: False):
        self._start_trials()
        while self._due and self._due[0][0] <= until and not is_done():
            self.now, worker = heapq.heappop(self._due)
            self._end_epoch(self._running[worker])
        return self

    def published(self):
        """A contestant that publishes only completed trials is credited with its leader, finished or not."""
        own = getattr(self.contestant, "published", lambda: None)()
        return min(self.runs, key=lambda run: run.best).row if own is None else own

    def _start_trials(self):
        for worker in range(self.workers):
            if worker not in self._running and (row := self.contestant.start(worker)) is not None:
                self._is_untried[row], self._running[worker] = False, Run(row, worker)
                self.runs.append(self._running[worker])
                heapq.heappush(self._due, (self.now + (1 + self.start_epochs) * self.table.epoch_cost[row], worker))

    def _end_epoch(self, run):
        run.epoch += 1
        value, is_last = float(self.table.y[run.row, run.epoch - 1]), run.epoch == self.table.length[run.row]
        run.best = min(run.best, math.inf if math.isnan(value) else value)
        if self.contestant.goes_on(run, value) and not is_last:
            heapq.heappush(self._due, (self.now + self.table.epoch_cost[run.row], run.worker))
            return
        self.best_completed = min(self.best_completed, run.best if is_last else math.inf)
        self.contestant.end(run, is_last)
        del self._running[run.worker]
        self._start_trials()


def measure(table, make_contestant, workers, seeds, start_epochs):
    """For each seed: whether it has matched, its regret, and the share of the budget until a completed trial did."""
    target, time = table.target(start_epochs), table.budget(start_epochs) / workers

    def one(seed):
        search, reached = Simulation(table, make_contestant, workers, seed, start_epochs), math.inf

        def has_reached():
            return search.best_completed <= target

        search.run(SHARE * time, has_reached)
        if has_reached():
            reached = search.now
        row = search.run(SHARE * time).published()
        search.run(CUT_OFF * time, has_reached)
        if has_reached():
            reached = min(reached, search.now)
        return float(table.best[row] <= target), table.regret(row), float(reached / time)

    return [one(seed) for seed in range(seeds)]
