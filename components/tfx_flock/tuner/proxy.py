"""The `tuner.oracle` that a worker's tuner sees: the coordinator, behind keras-tuner's own interface."""

from __future__ import annotations

import logging
import math
import numbers
from collections.abc import Mapping
from typing import Protocol

import keras_tuner
from keras_tuner.engine.trial import Trial as KerasTrial

from tfx_flock.schedulers import scoring, space
from tfx_flock.search.events import TrialStatus
from tfx_flock.search.messages import MAX_STEP, Finish, GetTrials, LowerLimit
from tfx_flock.tuner.running_trial import RunningTrial
from tfx_flock.tuner.worker_state import WorkerState

_STATUSES = {
    TrialStatus.COMPLETED: "COMPLETED",
    TrialStatus.PRUNED: "COMPLETED",
    TrialStatus.WAITING: "RUNNING",
    TrialStatus.RUNNING: "RUNNING",
}


class TrialSource(Protocol):
    """What starts and ends a worker's trials."""

    worker: WorkerState
    running: RunningTrial | None

    def start_trial(self) -> KerasTrial | None: ...

    def end_trial(self, running: RunningTrial, status: str, trial: KerasTrial) -> Finish: ...


class OracleProxy:
    """A stand-in for the user's oracle that asks the coordinator.

    Attributes that only describe the search, such as `objective`, come from the worker's own oracle.
    """

    _local: keras_tuner.Oracle
    _loop: TrialSource
    _limit: int | None

    def __init__(self, local: keras_tuner.Oracle, loop: TrialSource) -> None:
        vars(self).update(_local=local, _loop=loop, _limit=local.max_trials, verbose=0)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "max_trials":
            self._lower_max_trials(value)
            self._local.max_trials = value
            return
        if name != "verbose" and hasattr(self._local, name):
            logging.getLogger(__name__).warning(
                "Setting oracle.%s in a worker does not change the search. Set it in tuner_fn.", name
            )
        vars(self)[name] = value

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or name == "_local":
            raise AttributeError(name)
        return getattr(self._local, name)

    def __deepcopy__(self, _memo: object) -> OracleProxy:
        """keras-tuner copies each callback, and a callback may hold the tuner."""
        return self

    @property
    def trials(self) -> dict[str, KerasTrial]:
        """Asks the coordinator each time."""
        known, running = {trial.trial_id: trial for trial in self._fetch(GetTrials(all=True))}, self._loop.running
        return {**known, running.id: running.trial} if running else known

    @property
    def start_order(self) -> list[str]:
        return list(self.trials)

    @property
    def end_order(self) -> list[str]:
        """As in a serial search."""
        return [trial.trial_id for trial in self._fetch(GetTrials(all=True)) if trial.status != "RUNNING"]

    @property
    def hyperparameters(self) -> keras_tuner.HyperParameters:
        self._fetch(GetTrials())
        return self.get_space()

    def remaining_trials(self) -> int | None:
        limit = self._loop.worker.max_trials or self._limit
        return limit - len(self.trials) if limit else None

    def create_trial(self, tuner_id: str) -> KerasTrial:
        if (value := self._local.max_trials) not in (self._limit, self._loop.worker.max_trials):
            # In process the coordinator has this very oracle, and raises its limit for `tfx-flock extend`.
            if value in self._loop.worker.client.connection.call(GetTrials()).raised_limits:
                vars(self)["_limit"] = value
            else:  # The user's code has set it.
                self._lower_max_trials(value)
        return self._loop.start_trial() or KerasTrial(self.get_space(), trial_id="", status="STOPPED")

    def update_trial(self, trial_id: str, metrics: Mapping[str, float], step: int = 0) -> KerasTrial:
        running = self._loop.running
        if running is None or trial_id != running.id:
            raise ValueError(f"A worker can report only on the trial that it runs, not on {trial_id!r}.")
        running.report(metrics, step)
        return running.trial

    def end_trial(
        self, trial: KerasTrial | str | None = None, status: str = "COMPLETED", trial_id: str | None = None
    ) -> None:
        """Also takes the older form, `end_trial(trial_id, status)`."""
        if (running := self._loop.running) is None:
            raise ValueError("A worker can end only the trial that it runs, and only once.")
        ended, status = (running.trial, status) if trial is None or isinstance(trial, str) else (trial, trial.status)
        objective = self._local.objective.name
        if self._loop.end_trial(running, status, ended).outcome.is_scored and ended.metrics.exists(objective):
            # A subclass's `on_trial_end` may read the score from its own trial, as in a serial search.
            ended.score, ended.best_step = (
                ended.metrics.get_best_value(objective),
                ended.metrics.get_best_step(objective),
            )

    def update_space(self, hyperparameters: keras_tuner.HyperParameters) -> None:
        if (running := self._loop.running) and hyperparameters is not running.trial.hyperparameters:
            running.trial.hyperparameters.merge(hyperparameters, overwrite=False)

    def get_space(self) -> keras_tuner.HyperParameters:
        hps = keras_tuner.HyperParameters()
        hps.merge(self._loop.worker.space.hps or self._local.hyperparameters.space)
        return hps

    def get_trial(self, trial_id: str) -> KerasTrial:
        if (running := self._loop.running) and trial_id == running.id:
            return running.trial
        if found := self._fetch(GetTrials(trial=trial_id)):
            return found[0]
        raise KeyError(trial_id)

    def get_best_trials(self, num_trials: int = 1) -> list[KerasTrial]:
        return self._fetch(GetTrials(best=int(num_trials or MAX_STEP)))

    def save(self) -> None:
        """The coordinator's journal is the record."""

    def _lower_max_trials(self, value: object) -> None:
        limit = self._loop.worker.max_trials or self._limit or math.inf
        wanted = int(value) if isinstance(value, numbers.Integral) and value else math.inf
        if wanted > limit:
            raise keras_tuner.errors.FatalValueError(
                f"oracle.max_trials={value!r}: during a search it can only be lowered, from {limit}. "
                "Give the larger number in tuner_fn, or call search() there to run it serially."
            )
        if wanted < math.inf:
            self._loop.worker.max_trials = int(wanted)
            self._loop.worker.client.tell(LowerLimit(int(wanted)))

    def _fetch(self, request: GetTrials) -> list[KerasTrial]:
        reply = self._loop.worker.client.connection.call(request)
        self._loop.worker.space.learn(reply.space[len(self._loop.worker.space.hps) :])
        hps, trials = self._loop.worker.space.hps, []
        for found in reply.trials:
            status = _STATUSES.get(found.status, "FAILED")
            trial = KerasTrial(space.container(hps, found.values), found.trial, status, found.message)
            trial.score, trial.best_step = found.score, found.best_step
            for report in found.reports:
                scoring.track(trial, report, self._local.objective)
            trials.append(trial)
        return trials
