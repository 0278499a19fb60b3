"""Lets a custom training loop report between epochs. Importing it loads no TensorFlow."""

from __future__ import annotations

from collections.abc import Callable

listener: Callable[[int, float], None] | None = None


class TrialPruned(BaseException):
    """Unwinds a trial that should stop. Not an Exception, so that a trial's own handlers let it pass."""


def report_progress(step: int, value: float) -> None:
    """Reports the objective's value after `step` epochs, or other equal units of work.

    Call it from a `run_trial` or `HyperModel.fit` that does not use `model.fit`. It feeds the learning
    curves, and does not return if the search's pruner stops the trial. Outside a search it does nothing.
    """
    if int(step) != step or step < 0:
        raise ValueError(f"report_progress(step={step!r}): the step must be a whole number from 0.")
    if listener is not None:
        listener(int(step), float(value))
