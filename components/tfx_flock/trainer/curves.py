"""Stores a Trainer's learning curves in parts, for the executor to pass on to its listeners."""

from __future__ import annotations

import time

from tfx_flock.storage.notes import CurvePart, Epoch, Point
from tfx_flock.storage.run import Run

MAX_POINTS_PER_PART = 1000
_PARTS_PER_LIFETIME = 200
"""A part covers at least this share of the time so far, so that a week of training makes under 2,000."""


class CurveWriter:
    """The points that the chief has yet to store. A restart gives the same steps again, which the reader drops."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._number: int | None = None
        self._steps: dict[str, int] = {}
        self._last_step = 0
        self._began = self._written_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        now = time.monotonic()
        return now - self._written_at >= (now - self._began) / _PARTS_PER_LIFETIME

    def on_epoch(self, epoch: Epoch) -> None:
        """The steps run on through further fits."""
        if epoch.logs:
            self._last_step = max(epoch.done, self._last_step + 1)
            self.on_report(epoch.logs, self._last_step)

    def on_report(self, metrics: dict[str, float], step: int) -> bool:
        """Returns whether none of these metrics has had a later step."""
        is_in_order = all(step >= self._steps.get(name, 0) for name in metrics)
        self._steps |= dict.fromkeys(metrics, step)
        self._points.append(Point(step, time.time(), metrics))
        return is_in_order

    def write(self, run: Run) -> None:
        if not self._points:
            return
        if self._number is None:
            self._number = run.count_curve_parts()
        run.curve_part(self._number).write(CurvePart(_thinned(self._points)))
        self._points, self._number, self._written_at = [], self._number + 1, time.monotonic()


def _thinned(points: list[Point]) -> list[Point]:
    """Each set of names apart, so that a rare evaluation is not lost among the losses of each step."""
    by_names: dict[frozenset[str], list[Point]] = {}
    for point in points:
        by_names.setdefault(frozenset(point.metrics), []).append(point)
    kept = [each[:: -(1 + (len(each) - 1) // MAX_POINTS_PER_PART)] for each in by_names.values()]
    return sorted((point for each in kept for point in each), key=lambda point: point.time)
