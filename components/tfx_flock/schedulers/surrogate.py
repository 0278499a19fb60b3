"""A model of how points rank: scikit-learn's Gaussian process, on at most a fixed number of them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable

import numpy as np
from scipy import optimize, special, stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from tfx_flock.schedulers.encoding import Array

_MAX_ROWS = 150
_LENGTH, _NOISE = 0.3, 0.1
"""The medians of their log-normal priors. The length is for one axis, and grows with the root of their number."""
_SMOOTHNESS = 2.5
_GROWTH_FOR_REFIT, _STEPS_IN_REFIT = 1.3, 5
_OPTIMISM = 1.0
"""In standard deviations."""


def sample(costs: Array, chance: np.random.Generator) -> tuple[Array, Array]:
    """The rows to fit, which are the best and some others, and their ranks as standard normal values."""
    rows, half = np.argsort(costs, kind="stable"), _MAX_ROWS // 2
    if len(rows) > _MAX_ROWS:
        rows = np.concatenate([rows[:half], chance.choice(rows[half:], half, replace=False)])
    scores = special.ndtri((stats.rankdata(costs)[rows] - 0.5) / len(costs))
    return rows, (scores - scores.mean()) / (scores.std() or 1)


class Surrogate:
    """Predicts a point's normal score, of which lower is better. It keeps its length scales from fit to fit."""

    def __init__(self, columns: int) -> None:
        lengths = np.full(columns, _LENGTH * math.sqrt(columns))
        self._kernel = kernels.Matern(lengths, nu=_SMOOTHNESS) + kernels.WhiteKernel(_NOISE)
        self._prior, self._rows_at_refit = self._kernel.theta, 0
        self._model = GaussianProcessRegressor()

    def fit(self, features: Array, scores: Array, doubts: Array) -> Surrogate:
        """`doubts` are variances to add to each row's noise."""
        features = features.astype(float)
        if len(scores) >= _GROWTH_FOR_REFIT * self._rows_at_refit:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                refit = GaussianProcessRegressor(self._kernel, alpha=doubts, optimizer=self._most_probable)
                self._kernel, self._rows_at_refit = refit.fit(features, scores).kernel_, len(scores)
        noise = self._kernel.k2.noise_level + doubts
        self._model = GaussianProcessRegressor(self._kernel.k1, alpha=noise, optimizer=None).fit(features, scores)
        return self

    def promise(self, features: Array) -> Array:
        """An optimistic prediction, so that unknown regions get tried."""
        mean, spread = self._model.predict(features.astype(float), return_std=True)
        return mean - _OPTIMISM * spread

    def mean(self, features: Array) -> Array:
        return self._model.predict(features.astype(float))

    def _most_probable(
        self, misfit: Callable[[Array], tuple[float, Array]], start: Array, bounds: Array
    ) -> tuple[Array, float]:
        def with_prior(logarithms: Array) -> tuple[float, Array]:
            (value, slope), offset = misfit(logarithms), logarithms - self._prior
            return value + offset @ offset / 2, slope + offset

        options = {"maxiter": _STEPS_IN_REFIT}
        found = optimize.minimize(with_prior, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return found.x, found.fun
