"""Makes a trial's result into a message that the coordinator will take."""

from __future__ import annotations

import dataclasses
import logging

from keras_tuner.engine.trial import Trial

from tfx_flock import jsonable
from tfx_flock.search import messages
from tfx_flock.search.events import Outcome, Report

_MEGABYTES = messages.MAX_REQUEST_BYTES // 2**20


def completed_from(result: messages.Finish, trial: Trial, objectives: set[str]) -> messages.Finish:
    """Adds the trial's values and message. A result that the coordinator would refuse fails its trial alone."""
    message = str(trial.message).encode(errors="replace").decode()[-messages.MAX_MESSAGE_CHARACTERS :]
    try:
        values = jsonable.plain(trial.hyperparameters.values)
    except (TypeError, ValueError) as error:
        return _rejection(result, f"is not JSON ({error}). Hyperparameters must be numbers, text, or lists of those")
    result = dataclasses.replace(result, values=values, message=message if trial.message else None)
    if _fits(result):
        return result
    reports = [Report(r.step, {k: v for k, v in r.metrics.items() if k in objectives}) for r in result.reports]
    if not _fits(smaller := dataclasses.replace(result, reports=reports)):
        return _rejection(result, f"is over {_MEGABYTES} MB. Report fewer steps, or use smaller values")
    logging.getLogger(__name__).warning(
        "A trial reported over %d MB of metrics, so only its objective is kept.", _MEGABYTES
    )
    return smaller


def _fits(result: messages.Finish) -> bool:
    return len(jsonable.encode(result)) <= messages.MAX_REQUEST_BYTES - 2**10


def _rejection(result: messages.Finish, problem: str) -> messages.Finish:
    return messages.Finish(*result.fields, Outcome.REJECTED, message=f"The trial's result {problem}.")
