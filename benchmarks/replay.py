"""Replays a table of learning curves through the real coordinator and schedulers, on a simulated clock."""

import heapq
import json
import math
from dataclasses import dataclass

import keras_tuner
import numpy as np

from tfx_flock import schedulers
from tfx_flock.search import events, messages
from tfx_flock.search.coordinator import Coordinator, Rules
from tfx_flock.search.rungs import Rungs
from tfx_flock.search.scheduler import Decision
from tfx_flock.search.scheduler_queue import SchedulerQueue


class Table:
    """One `.npz` file. Lower is better."""

    def __init__(self, file):
        with np.load(file) as data:
            self.x, self.y, self.length, self.epoch_cost = (data[key] for key in ("x", "y", "length", "epoch_cost"))
            self.meta = json.loads(str(data["meta"]))
        self.name, self.family, self.space = file.stem, file.stem.partition("_")[0], self.meta["space"]
        self.best = np.where(np.isnan(self.y), np.inf, self.y).min(axis=1)
        self.full_trial = float(np.mean(self.length * self.epoch_cost))
        self.places = np.array([self.place(row) for row in self.x])

    def budget(self, start_epochs=0):
        return self.meta["budget_trials"] * (self.full_trial + start_epochs * float(self.epoch_cost.mean()))

    def place(self, values):
        """In the unit cube, on each hyperparameter's own scale."""

        def scaled(axis, value):
            if options := axis.get("values"):
                return int(np.argmin(np.abs(np.array(options) - value))) / max(1, len(options) - 1)
            low, high, value = (math.log(v) if axis["log"] else v for v in (axis["low"], axis["high"], value))
            return (value - low) / (high - low)

        return [scaled(axis, value) for axis, value in zip(self.space, values, strict=True)]

    def hyperparameters(self):
        hp = keras_tuner.HyperParameters()
        for axis in self.space:
            if options := axis.get("values"):
                hp.Choice(axis["name"], options if all(type(v) is int for v in options) else [*map(float, options)])
            else:
                declare = hp.Int if axis["type"] == "int" else hp.Float
                declare(axis["name"], axis["low"], axis["high"], sampling="log" if axis["log"] else "linear")
        return hp

    def nearest(self, values, tried):
        distances = np.square(self.places - self.place([values[axis["name"]] for axis in self.space])).sum(axis=1)
        return int(np.argmin(np.where(tried, np.inf, distances)))

    def target(self, seeds=200):
        """The median, over seeds, of the best value that random search completes within the budget."""
        bests = []
        for seed in range(seeds):
            order = np.random.default_rng(seed).permutation(len(self.best))
            spent = np.cumsum((self.length * self.epoch_cost)[order])
            bests.append(self.best[order[: max(1, np.searchsorted(spent, self.budget(), "right"))]].min())
        return float(np.median(bests))


@dataclass
class _Run:
    row: int
    noise: float
    epoch: int = 0


class Replay:
    """A proposal runs the nearest row that is still untried. `noise` is added to all of a run's values."""

    def __init__(self, table, search, workers, seed, start_epochs=0, noise=0.0):
        self.table, self.now, self.rows, self.workers = table, 0.0, {}, [f"w{n}/1" for n in range(workers)]
        self._start_epochs, self._noise, self._chance = start_epochs, noise, np.random.default_rng(seed)
        self._rungs, self._tried = Rungs.of(search), np.zeros(len(table.best), bool)
        objective = keras_tuner.Objective("loss", "min")
        # Its random search counts up from the seed, so neighbouring seeds would share their points.
        oracle = keras_tuner.oracles.RandomSearchOracle(
            objective, len(table.best), 10**6 * (seed + 1), table.hyperparameters()
        )
        scheduler = self.scheduler = schedulers.build(oracle, search)
        about = scheduler.describe()
        signature = events.Signature(about.oracle, about.objective, about.space, {})
        opened = events.Opened(
            run="", signature=signature, seed=about.seed, max_trials=about.max_trials, workers=workers
        )
        self.coordinator = Coordinator(
            [], opened, Rules(search, max_consecutive_errors=None), scheduler, lambda: self.now
        )
        self.ledger, self._agenda = self.coordinator.ledger, SchedulerQueue(self.coordinator, scheduler)
        self._running, self._due = {}, []
        for worker in self.workers:
            self.coordinator.enrol(worker)

    def run(self, until, is_done=lambda: False):
        self._start_trials()
        while self._due and self._due[0][0] <= until and not is_done():
            self.now, worker = heapq.heappop(self._due)
            self._end_epoch(worker)
        return self

    def time_out(self):
        self.coordinator.end(events.EndReason.TIMEOUT)

    def _start_trials(self):
        while calls := self._agenda.next_calls(len(self.workers) - len(self._running)):
            self._agenda.done(calls[0](), 0)
        for worker in self.workers:
            if worker not in self._running and (trial := self.coordinator.assign(worker)):
                row = self.rows[trial.repeats] if trial.repeats else self.table.nearest(trial.values, self._tried)
                self.rows[trial.id], self._tried[row] = row, True
                self._running[worker] = _Run(row, self._noise * self._chance.standard_normal())
                heapq.heappush(self._due, (self.now + (1 + self._start_epochs) * self.table.epoch_cost[row], worker))

    def _end_epoch(self, worker):
        run, table = self._running[worker], self.table
        run.epoch, length = run.epoch + 1, int(table.length[run.row])
        lease = worker, self.ledger.leases[worker].id, 1
        # A table does not say how many epochs were planned, so its longest run stands for that.
        is_early = self._rungs.is_early(run.epoch, table.y.shape[1], self._start_epochs, run.epoch)
        value = float(table.y[run.row, run.epoch - 1]) + run.noise
        decision = self.coordinator.progress(messages.Progress(*lease, run.epoch, value, is_early=is_early))
        if run.epoch < length and decision is Decision.CONTINUE:
            heapq.heappush(self._due, (self.now + table.epoch_cost[run.row], worker))
            return
        seen = table.y[run.row, : run.epoch]
        score = math.nan if np.isnan(seen).all() else float(np.nanmin(seen)) + run.noise
        outcome = events.Outcome.COMPLETED if run.epoch == length else events.Outcome.PRUNED
        self.coordinator.finish(messages.Finish(*lease, outcome, reports=[events.Report(0, {"loss": score})]))
        del self._running[worker]
        self._start_trials()


def cost_to_reach(table, target, search, workers, seed, limit, start_epochs=0):
    """The worker time, idle or busy, until a completed trial has reached the target. Infinite past `limit`."""
    replay = Replay(table, search, workers, seed, start_epochs)

    def has_reached():
        return replay.ledger.leader is not None and replay.ledger.leader.score <= target

    replay.run(limit / workers, has_reached)
    return replay.now * workers if has_reached() else math.inf
