"""Gives a trial's reports to the user's oracle, which scores them as it would in a serial search."""

from __future__ import annotations

import math
import warnings

import keras_tuner
from keras_tuner.engine.trial import Trial as KerasTrial

from tfx_flock import jsonable
from tfx_flock.schedulers import space
from tfx_flock.search.events import Finished, Objective, Outcome, Report, Settled, TrialStatus
from tfx_flock.search.ledger import Trial
from tfx_flock.search.space import Values


def settle(oracle: keras_tuner.Oracle, objective: Objective, result: Finished, problem: str | None) -> Settled:
    """Ends the oracle's trial. A `problem` with the result fails the trial, and not the search."""
    trial = oracle.trials[result.trial]
    problem = problem or (_missing_metrics(objective, result) if result.outcome.is_scored else None)
    is_scored = result.outcome.is_scored and not problem
    for report in result.reports if is_scored else ():
        oracle.update_trial(result.trial, report.metrics, step=report.step)
    trial.status, trial.message = "COMPLETED" if is_scored else "FAILED", result.message
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about a NaN score
        oracle.end_trial(trial)
    if result.outcome is Outcome.STOPPED:
        if isinstance(oracle, keras_tuner.oracles.HyperbandOracle):  # It promotes only from a round that has completed.
            trial.status, trial.score = "COMPLETED", math.inf if objective.direction == "min" else -math.inf
        return Settled(trial=result.trial, status=TrialStatus.STOPPED)
    if not is_scored:
        return Settled(trial=result.trial, status=TrialStatus.FAILED, message=problem)
    return _settled(trial, objective, result)


def settle_apart(oracle: keras_tuner.Oracle, objective: Objective, result: Finished, values: Values) -> Settled:
    """Scores a trial that the oracle does not keep."""
    if not result.outcome.is_scored or (problem := _missing_metrics(objective, result)):
        return Settled(
            trial=result.trial, status=TrialStatus.FAILED, message=problem if result.outcome.is_scored else None
        )
    trial = KerasTrial(space.container(oracle.hyperparameters.space, values), result.trial, "COMPLETED")
    for report in result.reports:
        track(trial, report, oracle.objective)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        oracle.score_trial(trial)
    return _settled(trial, objective, result)


def unfinished(oracle: keras_tuner.Oracle, trial: Trial) -> KerasTrial:
    """A trial that was cut short, as keras-tuner would hold it. It ran with the default of each value not given."""
    hps = space.container(oracle.trials[trial.id].hyperparameters.space, trial.values)
    hps.merge(space.from_declarations(trial.declarations), overwrite=False)
    hps.merge(oracle.hyperparameters.space, overwrite=False)  # It would have declared these later.
    hps.values = {**trial.values, **space.walk(hps.space, lambda _, hp: trial.values.get(hp.name, hp.default))}
    described = KerasTrial(hps, trial.id, "STOPPED")
    described.score = trial.score
    return described


def track(trial: KerasTrial, report: Report, objective: keras_tuner.Objective) -> None:
    directions = {objective.name: objective.direction, **space.describe_objective(objective).parts}
    for name, value in report.metrics.items():
        if not trial.metrics.exists(name):
            trial.metrics.register(name, direction=directions.get(name))
        trial.metrics.update(name, value, step=report.step)


def _settled(trial: KerasTrial, objective: Objective, result: Finished) -> Settled:
    if trial.score is not None and not math.isfinite(trial.score):
        trial.status = "FAILED"
        return Settled(trial=result.trial, status=TrialStatus.DIVERGED, score=float(trial.score))
    if trial.status != "COMPLETED" or trial.score is None:
        return Settled(trial=result.trial, status=TrialStatus.FAILED, message="The oracle rejected its result.")
    return Settled(
        trial=result.trial,
        status=TrialStatus(result.outcome.value),
        score=float(trial.score),
        best_step=jsonable.plain(trial.best_step),
        objectives={name: float(trial.metrics.get_best_value(name)) for name in objective.parts},
    )


def _missing_metrics(objective: Objective, result: Finished) -> str | None:
    needed, reported = {objective.name, *objective.parts}, [set(report.metrics) for report in result.reports]
    is_whole = needed <= set().union(*reported) and all(set(objective.parts) <= names for names in reported)
    return None if is_whole else f"It did not report {sorted(needed)}."
