"""The advised sampler. It draws many candidates, and takes those that a model of the trials' ranks likes best."""

from __future__ import annotations

from collections.abc import Sequence

import keras_tuner
import numpy as np
from scipy import stats

from tfx_flock.schedulers import space, surrogate
from tfx_flock.schedulers.coverage import Coverage
from tfx_flock.schedulers.encoding import Array, Cube
from tfx_flock.schedulers.ranking import Ranking
from tfx_flock.schedulers.samplers import Sampler, check_replaceable
from tfx_flock.schedulers.surrogate import Surrogate
from tfx_flock.search.events import Progressed, Settled
from tfx_flock.search.ledger import Trial
from tfx_flock.search.space import Values

_RANDOM_TRIALS = 8
_CANDIDATES = 500
_NEAR_THE_BEST, _BEST_TRIALS, _NEARNESS = 100, 5, 0.15
"""So many of the candidates are drawn around so many trials, with this spread on each axis."""
_TRIALS_FOR_EACH_PICK, _MAX_PICKS = 10, 100


class Auto(Sampler):
    """The sampler `"auto"`."""

    def __init__(self, oracle: keras_tuner.Oracle) -> None:
        check_replaceable(oracle)
        super().__init__(oracle)
        self._coverage, self._ranking = Coverage(oracle), Ranking(space.describe_objective(oracle.objective))
        self._earlier: Sequence[Values] = ()
        self._cube = Cube([])
        self._model: Surrogate | None = None
        self._prior: Surrogate | None = None
        self._points: dict[str, list[float]] = {}
        self._tried: set[bytes] = set()
        self._best_points: list[list[float]] = []
        self._picks: list[Array] = []

    def learn_from(self, earlier: Sequence[Values]) -> None:
        self._earlier = earlier

    def on_progress(self, progress: Progressed) -> None:
        self._ranking.on_progress(progress)

    def on_result(self, trial: Trial, settled: Settled) -> None:
        self._ranking.on_result(settled)
        if trial.id in self._points:  # The trial may have added values.
            self._points[trial.id] = self._point_of(trial.id)

    def replay(self, trial_id: str, values: Values) -> None:
        """All that it knows follows from the trials."""

    def suggest(self, trial_id: str) -> Values | None:
        if not (hps := self.oracle.hyperparameters.space):
            return self._coverage.untried({})
        chance = np.random.default_rng([self.oracle.seed % 2**32, len(self.oracle.trials)])
        if len(hps) != len(self._cube.hps):
            self._cube, self._points, self._tried, self._best_points, self._picks = Cube(hps), {}, set(), [], []
            self._model, self._prior = None, self._fit_earlier(chance)
        self._picks = self._picks or self._choose(chance)
        return self._coverage.untried(self._cube.values(self._picks.pop(0)))

    def _fit_earlier(self, chance: np.random.Generator) -> Surrogate | None:
        names = {hp.name for hp in self._cube.hps}
        fitting = (space.fit_into(self._cube.hps, point) for point in self._earlier if names & set(point))
        if len(earlier := [values for values in fitting if values]) < _RANDOM_TRIALS:
            return None
        rows, scores = surrogate.sample(np.arange(len(earlier)), chance)
        features = self._features([self._cube.point(earlier[row]) for row in rows])
        return Surrogate(features.shape[1]).fit(features, scores, np.zeros(len(rows)))

    def _choose(self, chance: np.random.Generator) -> list[Array]:
        """More at once as the trials add up, so that the cost of a suggestion stays flat."""
        names, places, doubts = self._ranking.trials()
        self._note_new_trials()
        if len(names) < _RANDOM_TRIALS:
            pool = self._candidates(chance)
            return [pool[np.argmin(self._prior.mean(self._cube.features(pool))) if self._prior else 0]]
        rows, scores = surrogate.sample(places, chance)
        points = [self._points[names[row]] for row in rows]
        tried, self._best_points = self._features(points), points[:_BEST_TRIALS]
        self._model = (self._model or Surrogate(tried.shape[1])).fit(tried, scores, doubts[rows])
        pool = self._candidates(chance)
        promise = self._model.promise(candidates := self._cube.features(pool))
        # The earlier search counts for as much as it has foretold this one's ranks.
        if self._prior and np.ptp(foretold := self._prior.mean(tried)) and np.ptp(scores):
            promise += max(0.0, stats.spearmanr(foretold, scores).statistic) * self._prior.mean(candidates)
        return list(pool[np.argsort(promise)[: min(max(1, len(names) // _TRIALS_FOR_EACH_PICK), _MAX_PICKS)]])

    def _candidates(self, chance: np.random.Generator) -> Array:
        """Points whose values differ from each other's and from every trial's, if there are any such."""
        pool = chance.random((_CANDIDATES, len(self._cube.hps)))
        if self._best_points:
            near = chance.normal(chance.choice(self._best_points, _NEAR_THE_BEST), _NEARNESS)
            pool[:_NEAR_THE_BEST] = np.where((near > 0) & (near < 1), near, pool[:_NEAR_THE_BEST])
        rows = {features.tobytes(): row for row, features in enumerate(self._cube.features(pool))}
        return pool[[row for key, row in rows.items() if key not in self._tried] or [0]]

    def _note_new_trials(self) -> None:
        new = {name: self._point_of(name) for name in self.oracle.start_order[len(self._points) :]}
        self._points |= new
        self._tried.update(features.tobytes() for features in self._features(list(new.values())))

    def _point_of(self, trial_id: str) -> list[float]:
        return self._cube.point(self.oracle.trials[trial_id].hyperparameters.values)

    def _features(self, points: list[list[float]]) -> Array:
        return self._cube.features(np.array(points).reshape(len(points), len(self._cube.hps)))
