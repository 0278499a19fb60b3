"""keras-tuner takes NumPy's mean and `nanmin` of a single number, several times a trial.

The best of one number is that number.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from keras_tuner.src.engine import metrics_tracking

_MEAN = metrics_tracking.MetricObservation.mean
_BEST = metrics_tracking.MetricHistory.get_best_value


def find_best_quickly() -> None:
    def mean(self: Any) -> Any:
        return np.float64(self.value[0]) if len(self.value) == 1 else _MEAN(self)

    def get_best_value(self: Any) -> Any:
        observations = self._observations
        return next(iter(observations.values())).mean() if len(observations) == 1 else _BEST(self)

    metrics_tracking.MetricObservation.mean = mean
    metrics_tracking.MetricHistory.get_best_value = get_best_value
