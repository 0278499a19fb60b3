"""The states that a call of `fit` goes through, as far as its checkpoints are concerned."""

from __future__ import annotations

import enum


class FitState(enum.Enum):
    """Where one fit stands."""

    NEW = enum.auto()
    """It has been called, and its checkpoint has not been looked for yet."""
    STARTING = enum.auto()
    """It has a checkpoint, and takes its first step as any fit does. That step shows whose the checkpoint is."""
    REPLAYING = enum.auto()
    """It is on its way to its checkpoint. Its callbacks are silent, and its steps only move the data on."""
    TRAINING = enum.auto()
    """It trains, and saves checkpoints."""
    UNSAVED = enum.auto()
    """It trains, and saves no checkpoints."""
    ENDED = enum.auto()

    def can_become(self, state: FitState) -> bool:
        """A fit that is replaying holds neither its first weights nor its saved ones, so it must get to training."""
        return state in _SUCCESSORS[self]


_SUCCESSORS = {
    FitState.NEW: {FitState.STARTING, FitState.TRAINING, FitState.UNSAVED},
    FitState.STARTING: {FitState.REPLAYING, FitState.TRAINING, FitState.UNSAVED, FitState.ENDED},
    FitState.REPLAYING: {FitState.TRAINING},
    FitState.TRAINING: {FitState.UNSAVED, FitState.ENDED},
    FitState.UNSAVED: {FitState.ENDED},
    FitState.ENDED: set(),
}
