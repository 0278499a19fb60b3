"""Where a pruner compares trials: at positions that grow by a constant factor, counted in epochs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tfx_flock.settings.work import Search

_ROUNDING = 1e-9
_RUNGS_IN_A_SHORT_FIT = 3


@dataclass(frozen=True)
class Rungs:
    """The positions at which a pruner may stop a trial."""

    first: float | None
    factor: int
    is_race: bool = False
    """Whether every report is a rung. That pays only with a sampler that learns from short trials."""

    @classmethod
    def of(cls, search: Search) -> Rungs:
        return cls(search.first_rung, search.reduction_factor, search.pruner == search.sampler == "auto")

    def reached_by(self, position: float) -> int | None:
        """The number of the highest rung, which by default is 0 at one epoch and less inside it."""
        if position <= 0:
            return None
        number = math.floor(math.log(position / (self.first or 1), self.factor) + _ROUNDING)
        return None if self.first and number < 0 else number

    def inside_first_epoch(self, epochs: float) -> list[float]:
        """By default only where a fit has too few epochs to be pruned between them."""
        if not self.first and epochs >= self.factor**2:
            return []
        lowest = self.first or epochs / self.factor**_RUNGS_IN_A_SHORT_FIT
        positions = ((self.first or 1.0) * float(self.factor) ** n for n in range(-_RUNGS_IN_A_SHORT_FIT, 10))
        found = [position for position in positions if lowest - _ROUNDING <= position < 1 - _ROUNDING]
        between = [each for position in found if self.is_race and (each := 2 * position) < 1 - _ROUNDING]
        return sorted(found + between)

    def is_early(self, position: float, epochs: float, start_seconds: float, training_seconds: float) -> bool:
        """A stop saves the rest of a trial but not its start, so a dear start is given more time to prove itself.

        The last rung that leaves most of the fit ahead is never early.
        """
        is_optional = not self.first and position * self.factor**2 <= epochs + _ROUNDING
        return is_optional and training_seconds < start_seconds
