"""Each hyperparameter as a numeric axis, and how much each one matters."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tfx_flock.report.table import cell, parameter_names
from tfx_flock.search.ledger import Ledger, Trial, TrialStatus

MIN_TRIALS_FOR_IMPORTANCE = 5
_MAX_TRIALS_FOR_IMPORTANCE = 1000
_BINS = 5


@dataclass(frozen=True)
class Axis:
    name: str
    positions: list[float | None]
    """One for each trial: the value, its logarithm, or its place in `labels`. None where it is inactive."""
    labels: list[str] | None = None
    is_log: bool = False


def standings(ledger: Ledger) -> list[Trial]:
    """The completed trials, best first, then the pruned ones: a pruner may let very few complete."""
    pruned = [
        trial
        for trial in ledger.trials.values()
        if trial.status is TrialStatus.PRUNED and trial.score is not None and math.isfinite(trial.score)
    ]
    pruned.sort(key=lambda trial: trial.score or 0.0, reverse=ledger.objective["direction"] == "max")
    return ledger.ranked() + pruned


def axes(ledger: Ledger, trials: Sequence[Trial]) -> list[Axis]:
    """Leaves out what never varies, and Hyperband's bookkeeping."""
    logarithmic = {entry["config"]["name"] for entry in ledger.space if entry["config"].get("sampling") == "log"}
    found = []
    for name in parameter_names(ledger):
        values: list[Any] = [cell(trial, name) for trial in trials]
        given = {value for value in values if value is not None}
        if name.startswith("tuner/") or len(set(values)) < 2:
            continue
        if are_numbers(given):
            is_log = name in logarithmic and min(given) > 0
            scale = math.log10 if is_log else float
            found.append(Axis(name, [None if value is None else scale(value) for value in values], None, is_log))
        else:
            places = {label: place for place, label in enumerate(sorted(set(map(str, given))))}
            found.append(Axis(name, [None if value is None else places[str(value)] for value in values], list(places)))
    return found


def are_numbers(values: set[Any]) -> bool:
    return all(type(value) in (int, float) and math.isfinite(value) for value in values)


def importances(ledger: Ledger) -> dict[str, float]:
    """Optuna's PED-ANOVA over the standings, largest first. Empty if there are too few trials to tell."""
    ranked = standings(ledger)
    trials = ranked[:: math.ceil(len(ranked) / _MAX_TRIALS_FOR_IMPORTANCE) or 1]
    varied = axes(ledger, trials)
    if len(trials) < MIN_TRIALS_FOR_IMPORTANCE or not varied or len({trial.score for trial in ranked}) < 2:
        return {}
    import optuna

    distributions: dict[str, optuna.distributions.BaseDistribution] = {}
    columns = {}
    for axis in varied:
        categories = _categories(axis)
        column = columns[axis.name] = categories or [position or 0.0 for position in axis.positions]
        distributions[axis.name] = (
            optuna.distributions.CategoricalDistribution(sorted(set(column)))
            if categories
            else optuna.distributions.FloatDistribution(min(column), max(column))
        )
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            study = optuna.create_study(direction="minimize")
            places: dict[tuple[TrialStatus, float | None], int] = {}
            for index, trial in enumerate(trials):
                params = {name: column[index] for name, column in columns.items()}
                # PED-ANOVA reads only the order, in which a pruned trial never beats a completed one.
                place = places.setdefault((trial.status, trial.score), index)
                study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=place))
            # The default, the best tenth, is a single trial in a small search.
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(
                target_quantile=min(0.5, max(0.1, 5 / len(trials)))
            )
            return dict(optuna.importance.get_param_importances(study, evaluator=evaluator))
    finally:
        optuna.logging.set_verbosity(verbosity)


def _categories(axis: Axis) -> list[float] | None:
    """None for a continuous axis. As numbers, many trials on one value would look like a sharp optimum."""
    given = sorted({position for position in axis.positions if position is not None})
    if axis.labels or len(given) <= _BINS:
        bins = {position: place for place, position in enumerate(given)}
    elif None in axis.positions:
        bins = {position: place * _BINS // len(given) for place, position in enumerate(given)}
    else:
        return None
    return [-1.0 if position is None else float(bins[position]) for position in axis.positions]
