"""Mistakes that every trial would repeat, which therefore end a search at its first."""

from __future__ import annotations

import difflib
from collections.abc import Mapping

import keras_tuner

from tfx_flock.errors import ConfigError
from tfx_flock.search.events import Objective

_UNSPECIFIED = "default_objective"
_NAMES_SHOWN = 40


class FatalMistake(ConfigError, keras_tuner.errors.FatalError):  # type: ignore[misc]
    """A ConfigError that keras-tuner does not take for one trial's failure."""


def missing_objective(objective: Objective, result: object) -> str | None:
    """Why keras-tuner could not score what `run_trial` has returned, where it would only raise a KeyError."""
    if objective.name == _UNSPECIFIED:
        return None
    if isinstance(result, list):
        return next(filter(None, (missing_objective(objective, each) for each in result)), None)
    is_single, history = objective.name in objective.parts, getattr(result, "history", None)
    metrics = result if is_single and isinstance(result, dict) else history
    if not isinstance(metrics, Mapping):
        return None
    for name in objective.parts:
        if name not in metrics:
            return _unknown(name, sorted(map(str, metrics)))
    if is_single and not isinstance(result, dict):
        logged, epochs = len(metrics[objective.name]), max(map(len, metrics.values()))
        if logged < epochs:
            return (
                f"The objective {objective.name!r} is logged in only {logged} of {epochs} epochs, and keras-tuner "
                "needs it in each. Drop validation_freq, or return the score from a HyperModel.fit of your own."
            )
    return None


def _unknown(name: str, known: list[str]) -> str:
    listed = ", ".join(known[:_NAMES_SHOWN]) + (", ..." if known[_NAMES_SHOWN:] else "")
    fix = "Give the tuner one of those, or add the metric to compile()."
    if name.startswith("val_") and not any(each.startswith("val_") for each in known):
        fix = "A name that starts with val_ needs validation_data or validation_split in fit_kwargs."
    elif close := difflib.get_close_matches(name, known, n=1):
        fix = f"Did you mean {close[0]!r}?"
    return f"The objective {name!r} is not among the trial's metrics, which are: {listed or 'none'}.\n{fix}"
