"""How a Trainer or a trial hears of a `fit`, whichever library runs it."""

from __future__ import annotations

from dataclasses import dataclass

from tfx_flock.storage.notes import Epoch


@dataclass(frozen=True)
class Step:
    """One call of the training step, which may take several batches."""

    batches_before: int
    batches_done: int
    batches_in_epoch: int | None
    logs: object


class FitListener:
    """Hears of one fit's progress, and may stop it. By default it does nothing."""

    def on_first_epoch_step(self, step: Step) -> bool:
        """Returns whether to stop the fit, which then raises FitStopped."""
        return False

    def digest_of_weights(self) -> str:
        """For the epoch that is ending. It is asked before the callbacks, which may change them, and after."""
        return ""

    def on_epoch(self, epoch: Epoch, is_restored: bool) -> bool:
        """Returns whether to stop the fit, with no checkpoint."""
        return False

    def on_end(self, epoch: Epoch) -> None:
        """Comes after the callbacks' `on_train_end`, which may have changed the weights."""

    def on_unwatched(self) -> None:
        """The fit goes on unwatched, so the last that was heard of it is not its result."""


class FitStopped(BaseException):
    """The listener has ended a fit inside an epoch, so the fit has no history."""
