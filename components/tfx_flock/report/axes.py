"""Each hyperparameter as a numeric axis, and how much each one matters."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tfx_flock.report.table import Cell, cell, parameter_names
from tfx_flock.search.events import TrialStatus
from tfx_flock.search.ledger import Ledger, Trial

MIN_TRIALS_FOR_IMPORTANCE = 5
_MAX_TRIALS_FOR_IMPORTANCE = 1000


@dataclass(frozen=True)
class Axis:
    """One hyperparameter's values as positions on a chart."""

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
    return ledger.ranked() + ledger.best_first(pruned)


def axes(ledger: Ledger, trials: Sequence[Trial]) -> list[Axis]:
    """Leaves out what never varies, and Hyperband's bookkeeping."""
    logarithmic = {entry.name for entry in ledger.space if entry.config.get("sampling") == "log"}
    found = []
    for name in parameter_names(ledger):
        values = [cell(trial, name) for trial in trials]
        given = {value for value in values if value is not None}
        if name.startswith("tuner/") or len(set(values)) < 2:
            continue
        if numbers := as_numbers(given):
            is_log = name in logarithmic and min(numbers) > 0
            scale = math.log10 if is_log else float
            found.append(Axis(name, [None if value is None else scale(float(value)) for value in values], None, is_log))
        else:
            places = {label: place for place, label in enumerate(sorted(set(map(str, given))))}
            found.append(Axis(name, [None if value is None else places[str(value)] for value in values], list(places)))
    return found


def as_numbers(values: Collection[Cell]) -> list[float]:
    """Empty unless all are finite numbers."""
    numbers = [float(value) for value in values if value is not None and type(value) in (int, float)]
    return numbers if len(numbers) == len(values) and all(map(math.isfinite, numbers)) else []


def importances(ledger: Ledger) -> dict[str, float]:
    """Optuna's PED-ANOVA over the standings, largest first. Empty if there are too few trials to tell."""
    ranked = standings(ledger)
    trials = ranked[:: math.ceil(len(ranked) / _MAX_TRIALS_FOR_IMPORTANCE) or 1]
    varied = axes(ledger, trials)
    if len(trials) < MIN_TRIALS_FOR_IMPORTANCE or not varied or len({trial.score for trial in ranked}) < 2:
        return {}
    import optuna

    distributions: dict[str, optuna.distributions.BaseDistribution] = {}
    for axis in varied:
        given = sorted({position for position in axis.positions if position is not None})
        distributions[axis.name] = (
            optuna.distributions.CategoricalDistribution(given)
            if axis.labels
            else optuna.distributions.FloatDistribution(given[0], given[-1])
        )
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            study = optuna.create_study(direction="minimize")
            places: dict[tuple[TrialStatus, float | None], int] = {}
            for index, trial in enumerate(trials):
                params = {axis.name: axis.positions[index] for axis in varied if axis.positions[index] is not None}
                active = {name: distributions[name] for name in params}
                # PED-ANOVA reads only the order, in which a pruned trial never beats a completed one.
                place = places.setdefault((trial.status, trial.score), index)
                study.add_trial(optuna.trial.create_trial(params=params, distributions=active, value=place))
            # The default, the best tenth, is mostly noise in a small search.
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(
                target_quantile=min(0.5, max(0.1, 15 / len(trials)))
            )
            return dict(optuna.importance.get_param_importances(study, evaluator=evaluator))
    finally:
        optuna.logging.set_verbosity(verbosity)
