"""Our own contestant on a table of learning curves: the real coordinator and schedulers."""

import math

import keras_tuner
import numpy as np

from benchmarks.tables import options_of
from tfx_flock import schedulers
from tfx_flock.search import events, messages
from tfx_flock.search.coordinator import Coordinator, Rules
from tfx_flock.search.rungs import Rungs
from tfx_flock.search.scheduler import Decision
from tfx_flock.search.scheduler_queue import SchedulerQueue

CANDIDATES = 500
_POINTS = {}
"""Each table's rows, as the sampler's points."""


def hyperparameters(table):
    hp = keras_tuner.HyperParameters()
    for axis in table.space:
        if axis.get("values"):
            hp.Choice(axis["name"], options_of(axis))
        else:
            declare = hp.Int if axis["type"] == "int" else hp.Float
            declare(axis["name"], axis["low"], axis["high"], sampling="log" if axis["log"] else "linear")
    return hp


class Replay:
    """A search with these settings. Each run's values get one normal error, of the size `noise`."""

    def __init__(self, search, simulation, noise=0.0, draws_own_points=False):
        self._search, self._simulation, self._noise, table = search, simulation, noise, simulation.table
        self.rows, self._errors, self._rungs = {}, {}, Rungs.of(search)
        objective = keras_tuner.Objective("loss", "min")
        oracle = keras_tuner.oracles.RandomSearchOracle(
            objective, len(table.best), simulation.seed + 1, hyperparameters(table)
        )
        scheduler = self.scheduler = schedulers.build(oracle, search)
        if search.sampler == "auto" and not draws_own_points:
            self._choose_among_rows(getattr(scheduler, "_inner", scheduler)._sampler)
        about, workers = scheduler.describe(), simulation.workers
        signature = events.Signature(about.oracle, about.objective, about.space, {})
        rules = Rules(search, max_consecutive_errors=None)
        opened = events.Opened(run="", signature=signature, seed=about.seed, max_trials=None, workers=workers)
        opened.publishes_unfinished, opened.scores_best_epoch = rules.publishes_unfinished, True
        self.coordinator = Coordinator([], opened, rules, scheduler, lambda: simulation.now)
        self.ledger, self._queue = self.coordinator.ledger, SchedulerQueue(self.coordinator, scheduler)
        for worker in range(workers):
            self.coordinator.enrol(f"w{worker}/1")

    def _choose_among_rows(self, sampler):
        """In place of the points that it would draw. Some rows share their values, so those may come twice."""
        simulation, points = self._simulation, _POINTS.setdefault(self._simulation.table.name, {})

        def candidates(chance):
            rows = chance.permutation(simulation.untried())[:CANDIDATES]
            for row in set(rows) - points.keys():
                points[row] = sampler._cube.point(simulation.table.values(row))
            return np.array([points[row] for row in rows])

        sampler._candidates, sampler._coverage.untried = candidates, lambda values: values

    def start(self, worker):
        while calls := self._queue.next_calls(1):
            self._queue.done(calls[0](), 0)
        if not (trial := self.coordinator.assign(f"w{worker}/1")):
            return None
        simulation, untried = self._simulation, self._simulation.untried()
        if trial.repeats:
            row = self.rows[trial.repeats]
        else:
            row = simulation.table.nearest(trial.values, untried) if self._search.sampler else untried[0]
        self.rows[trial.id], self._errors[worker] = row, self._noise * simulation.chance.standard_normal()
        return row

    def goes_on(self, run, value):
        # A table does not say how many epochs were planned, so its longest run stands for that.
        planned, start = self._simulation.table.y.shape[1], self._simulation.start_epochs
        is_early = self._rungs.is_early(run.epoch, planned, start, run.epoch)
        progress = messages.Progress(*self._lease(run), run.epoch, value + self._errors[run.worker], is_early=is_early)
        return self.coordinator.progress(progress) is Decision.CONTINUE

    def end(self, run, is_completed):
        score = run.best + self._errors[run.worker] if math.isfinite(run.best) else math.nan
        outcome = events.Outcome.COMPLETED if is_completed else events.Outcome.PRUNED
        self.coordinator.finish(
            messages.Finish(*self._lease(run), outcome, reports=[events.Report(0, {"loss": score})])
        )

    def published(self):
        if front_runner := self.ledger.front_runner():
            return self.rows[front_runner[0].id]
        return self.rows[self.ledger.leader.id] if self.ledger.may_publish_unfinished else None

    def _lease(self, run):
        return f"w{run.worker}/1", self.ledger.leases[f"w{run.worker}/1"].id, 1
