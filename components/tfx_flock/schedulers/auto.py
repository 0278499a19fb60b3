"""The advised sampler: scikit-learn's extremely randomised trees, fitted to how trials rank."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence

import keras_tuner
import numpy as np
from scipy import special, stats
from sklearn.tree import ExtraTreeRegressor

from tfx_flock.schedulers import space
from tfx_flock.schedulers.coverage import Coverage
from tfx_flock.schedulers.encoding import Array, Cube
from tfx_flock.schedulers.samplers import Sampler, check_replaceable
from tfx_flock.search.events import Progressed, Settled, TrialStatus
from tfx_flock.search.ledger import Trial
from tfx_flock.search.space import Values

# These were chosen on the tuning half of `benchmarks.search_quality`.
_RANDOM_TRIALS = 8
_TREES, _FEATURE_SHARE = 16, 0.5
_CANDIDATES = 500
_OPTIMISM = 0.2
"""In standard deviations of the trees' predictions."""
_TRIALS_FOR_EACH_PICK = 10
_MAX_ROWS, _MAX_PICKS = 2000, 100


class Forest:
    """Predicts how a point would rank, as a standard normal value. Lower is better."""

    def __init__(self, features: Array, shares: Array, chance: np.random.Generator) -> None:
        rows = np.argsort(shares)
        if len(rows) > _MAX_ROWS:
            half = _MAX_ROWS // 2
            rows = np.concatenate([rows[:half], chance.choice(rows[half:], half, replace=False)])
        # Tree by tree, as the ensemble's own bookkeeping would take longer than the fitting.
        state, ranks = np.random.RandomState(chance.integers(2**31)), special.ndtri(shares[rows])
        trees = (ExtraTreeRegressor(max_features=_FEATURE_SHARE, random_state=state) for _ in range(_TREES))
        self._trees = [tree.fit(features[rows], ranks, check_input=False) for tree in trees]

    def promise(self, features: Array) -> Array:
        predictions = np.array([tree.predict(features, check_input=False) for tree in self._trees])
        return predictions.mean(axis=0) - _OPTIMISM * predictions.std(axis=0)


class Auto(Sampler):
    """The sampler `"auto"`."""

    def __init__(self, oracle: keras_tuner.Oracle) -> None:
        check_replaceable(oracle)
        super().__init__(oracle)
        self._coverage, self._cube, self._ranking = Coverage(oracle), Cube([]), _Ranking(oracle.objective.direction)
        self._earlier: Sequence[Values] = ()
        self._prior: Forest | None = None
        self._points: dict[str, list[float]] = {}
        self._picks: list[Array] = []

    def learn_from(self, earlier: Sequence[Values]) -> None:
        self._earlier = earlier

    def on_progress(self, progress: Progressed) -> None:
        self._ranking.on_progress(progress)

    def on_result(self, trial: Trial, settled: Settled) -> None:
        self._ranking.on_result(settled)
        self._points.pop(trial.id, None)  # The trial may have added values.

    def replay(self, trial_id: str, values: Values) -> None:
        """All that it knows follows from the trials."""

    def suggest(self, trial_id: str) -> Values | None:
        if not (hps := self.oracle.hyperparameters.space):
            return self._coverage.untried({})
        chance = np.random.default_rng([self.oracle.seed % 2**32, len(self.oracle.trials)])
        if len(hps) != len(self._cube.hps):
            self._cube, self._points, self._picks = Cube(hps), {}, []
            self._prior = self._fit_earlier(chance)
        self._picks = self._picks or self._choose(chance)
        return self._coverage.untried(self._cube.values(self._picks.pop(0)))

    def _fit_earlier(self, chance: np.random.Generator) -> Forest | None:
        names = {hp.name for hp in self._cube.hps}
        fitting = (space.fit_into(self._cube.hps, point) for point in self._earlier if names & set(point))
        points = np.array([self._cube.point(values) for values in fitting if values])
        if len(points) < _RANDOM_TRIALS:
            return None
        return Forest(self._cube.features(points), (np.arange(len(points)) + 0.5) / len(points), chance)

    def _choose(self, chance: np.random.Generator) -> list[Array]:
        """More at once as the trials add up, so that the cost of a suggestion stays flat."""
        shares, pool = self._ranking.shares(), self._candidates(chance)
        if len(shares) < _RANDOM_TRIALS and not self._prior:
            return [pool[0]]
        for name in self.oracle.trials.keys() - self._points.keys():
            self._points[name] = self._cube.point(self.oracle.trials[name].hyperparameters.values)
        candidates = self._cube.features(pool)
        promise = self._promise(candidates, shares, chance)
        seen, picks = {row.tobytes() for row in self._features(list(self._points))}, []
        for index in np.argsort(promise):
            if (key := candidates[index].tobytes()) not in seen:
                seen.add(key)
                picks.append(pool[index])
        return picks[: min(max(1, len(shares) // _TRIALS_FOR_EACH_PICK), _MAX_PICKS)] or [pool[0]]

    def _candidates(self, chance: np.random.Generator) -> Array:
        return chance.random((_CANDIDATES, len(self._cube.hps)))

    def _promise(self, candidates: Array, shares: dict[str, float], chance: np.random.Generator) -> Array:
        """The earlier search counts for as much as it has foretold this one's ranks."""
        if self._prior and len(shares) < _RANDOM_TRIALS:
            return self._prior.promise(candidates)
        tried, ranks = self._features(list(shares)), np.array(list(shares.values()))
        promise = Forest(tried, ranks, chance).promise(candidates)
        if self._prior and np.ptp(foretold := self._prior.promise(tried)) and np.ptp(ranks):
            promise += max(0.0, stats.spearmanr(foretold, ranks).statistic) * self._prior.promise(candidates)
        return promise

    def _features(self, trials: list[str]) -> Array:
        points = np.array([self._points[name] for name in trials])
        return self._cube.features(points.reshape(len(trials), len(self._cube.hps)))


class _Ranking:
    """Puts running, pruned, failed and completed trials on one scale: the share of trials that do better."""

    def __init__(self, direction: str) -> None:
        self._sign, self._lock = -1 if direction == "max" else 1, threading.Lock()
        self._curves: dict[str, dict[int, float]] = {}
        """Each trial's best cost by the time that its training had doubled again."""
        self._first_fits: dict[str, str] = {}
        self._costs: dict[str, float] = {}
        self._best = math.inf

    def on_progress(self, progress: Progressed) -> None:
        cost = self._sign * progress.value if math.isfinite(progress.value) else math.inf
        with self._lock:
            if progress.position and self._first_fits.setdefault(progress.trial, progress.fit) == progress.fit:
                curve = self._curves.setdefault(progress.trial, {})
                curve.setdefault(math.floor(math.log2(progress.position)), min([cost, *curve.values()]))

    def on_result(self, settled: Settled) -> None:
        is_scored = settled.status in (TrialStatus.COMPLETED, TrialStatus.PRUNED)
        cost = self._sign * (settled.score or 0.0) if is_scored else math.inf
        if settled.status is TrialStatus.COMPLETED:
            self._best = min(self._best, cost)
        # A pruned trial that seems to beat them all was scored on another scale, as in a phase of pre-training.
        if settled.status is not TrialStatus.PRUNED or cost >= self._best or math.isinf(self._best):
            self._costs[settled.trial] = cost

    def shares(self) -> dict[str, float]:
        with self._lock:
            curves = {name: dict(curve) for name, curve in self._curves.items()}
        ranks = (stats.rankdata(list(self._costs.values())) - 0.5) / max(1, len(self._costs))
        shares, rivals = dict(zip(self._costs, ranks, strict=True)), {}
        for name in (name for name in curves if name not in self._costs):
            level, cost = max(curves[name].items())
            if level not in rivals:
                costs = (curve.get(level, self._costs.get(other)) for other, curve in curves.items())
                rivals[level] = np.sort([each for each in costs if each is not None])
            shares[name] = (np.searchsorted(rivals[level], cost) + 0.5) / len(rivals[level])
        return shares
