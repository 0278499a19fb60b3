"""One attempt at a trial, on the worker that holds it."""

from __future__ import annotations

import contextlib
import functools
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path

import keras_tuner
from keras_tuner.engine.trial import Trial as KerasTrial

from tfx_flock.frameworks.jax import folders as jax_folders
from tfx_flock.frameworks.keras import backends, fits, version_1
from tfx_flock.frameworks.keras.watched_fit import WatchedFit
from tfx_flock.frameworks.listener import FitStopped
from tfx_flock.frameworks.tensorflow import workers
from tfx_flock.recovery import gathering
from tfx_flock.recovery.checkpointer import Checkpointer
from tfx_flock.recovery.policy import SavePolicy
from tfx_flock.schedulers import scoring, space
from tfx_flock.search import confirming, messages
from tfx_flock.search.events import Outcome, Report
from tfx_flock.search.session import trial_file_name
from tfx_flock.tuner import trial_result
from tfx_flock.tuner.best_weights import BestWeights
from tfx_flock.tuner.declarations import Declarer
from tfx_flock.tuner.progress import TrialPruned
from tfx_flock.tuner.reporter import Reporter
from tfx_flock.tuner.session import TrialSession
from tfx_flock.tuner.trial_checkpoints import TrialCheckpoints
from tfx_flock.tuner.trial_fit import TrialFit
from tfx_flock.tuner.worker_state import WorkerState

_OUTCOMES = {"COMPLETED": Outcome.COMPLETED, "FAILED": Outcome.REJECTED}


class RunningTrial:
    """An attempt and its parts. It holds its reports until it ends, so that it counts whole or not at all."""

    def __init__(self, assignment: messages.Assignment, worker: WorkerState) -> None:
        self._worker, self._given, self.id = worker, set(assignment.values), assignment.trial
        self._lease = lease = messages.Lease(worker.name, assignment.trial, assignment.attempt)
        # In the step's own process, a mock or a debugger may change what the code does from one try to the next.
        self._checkpoint = None if worker.context.is_in_process else assignment.checkpoint
        worker.space.learn(assignment.space)
        hps = space.container(worker.space.hps[: assignment.space_size], assignment.values)
        self.trial = KerasTrial(hps, self.id)
        self._reports: list[Report] = []
        self.declarer = Declarer(self.trial.hyperparameters, worker.space, worker.client, lease, assignment.declare)
        self._store = TrialCheckpoints(self.directory, lease, worker)
        self._weights = BestWeights(lambda: self._store.folder / "best", lease, worker)
        self.reporter = Reporter(lease, worker, self.declarer.release_other_workers, self._weights.upload_lead)
        self.session = TrialSession(worker, self.reporter, lambda: self._checkpointer)
        if self._checkpoint:
            self._store.rewind_generators()

    @property
    def objectives(self) -> set[str]:
        return {self._worker.objective.name, *space.describe_objective(self._worker.objective).parts}

    def directory(self) -> Path:
        try:
            return self._worker.files.directory(self.id, lambda: self._checkpoint)
        except (OSError, zipfile.BadZipFile) as error:
            self._say(f"WARNING: it starts again, as its checkpoint cannot be read: {error!r}")
            return self._worker.files.directory(self.id)

    def report(self, metrics: Mapping[str, float], step: int) -> None:
        if missing := set(space.describe_objective(self._worker.objective).parts) - set(metrics):
            raise ValueError(f"The objective {sorted(missing)} is not among the trial's metrics: {sorted(metrics)}.")
        if not 0 <= step <= messages.MAX_STEP:
            raise ValueError(f"update_trial(step={step!r}): the step must be a whole number from 0.")
        self._reports.append(Report(int(step), {str(name): float(value) for name, value in metrics.items()}))
        scoring.track(self.trial, self._reports[-1], self._worker.objective)
        self.declarer.release_other_workers()

    def on_own_best_epoch(self, model: fits.Model, value: float) -> None:
        """A custom loop has told keras-tuner's callback of it."""
        if not (fits.is_in_fit() or self.reporter.is_pruned):
            last, is_known = self.reporter.fits.latest, math.isfinite(value)
            self._weights.offer(
                model, 2 * last.number + 1, last.model_number, value if is_known else None, not is_known
            )

    def fit(self, fit: fits.Fit) -> fits.History:
        worker = self._worker
        if worker.client.workers.size > workers.of(fit.model).size:
            fix = "Build it in the hypermodel, or inside `with self.distribution_strategy.scope():`."
            if backends.of(fit.model) != "tensorflow":
                fix = "Keras can share a trial only on TensorFlow, so use one worker for each."
            raise keras_tuner.errors.FatalValueError(
                f"With Search(workers_per_trial=...), this model would be trained once on each worker. {fix}"
            )
        self.declarer.release_other_workers()
        patches, row = worker.context.patches, fits.patch_set_of(fit.model)
        with fits.guarding(patches, row, fit.model):
            listener = TrialFit(fit, self.reporter, self._weights, worker)
        if patches.problem(row):
            return fit.run()
        earlier = version_1.restore(fit, self._store.folder / f"fit-{listener.stage.number - 1}", self._say)
        self.reporter.values += [value for _, logs in earlier if (value := self.reporter.value_in(logs)) is not None]
        with contextlib.suppress(FitStopped):
            history = WatchedFit(fit, listener, self._checkpointer, patches).run()
        if self.reporter.is_pruned:
            raise TrialPruned
        version_1.prepend(earlier, history)
        return history

    def result(self, status: str, trial: KerasTrial) -> messages.Finish:
        """Ends the attempt, which has keras-tuner's `status`, and stores its files if they may be needed."""
        worker, self.declarer.is_awaited = self._worker, False
        worker.uploads.finish()
        outcome, files, weights = _OUTCOMES.get(status, Outcome.ERROR), None, None
        if outcome is Outcome.COMPLETED and self.reporter.is_pruned:
            outcome = Outcome.PRUNED
        elif outcome is Outcome.COMPLETED:
            self.reporter.end()
            self._warn_of_unused_values()
            if worker.search.keep_best and worker.user.has_own_trials and worker.client.workers.size > 1:
                jax_folders.refuse_unshared(worker.client.workers, self.directory())
                gathering.gather_files(worker.client.workers, str(self.directory()), "the end of a trial")
            if worker.client.is_leader:
                files, weights = self._upload_results()
        result = messages.Finish(
            *self._lease.fields,
            outcome,
            declarations=self.declarer.declarations(),
            reports=self._reports,
            checkpoint=files,
            weights=weights,
        )
        return trial_result.completed_from(result, trial, self.objectives)

    def _upload_results(self) -> tuple[str | None, str | None]:
        """The names of its directory and of its weights, where they may be needed."""
        worker, metrics, objective = self._worker, self.trial.metrics, self._worker.objective.name
        score = float(metrics.get_best_value(objective)) if metrics.exists(objective) else math.nan
        can_place = worker.search.keep_best and math.isfinite(score) and not confirming.round_of(self.id)
        is_kept = can_place and worker.files.has_users_files(self.id)
        files = None
        if worker.keeps_files or (is_kept and self._weights.is_among_best(score)):
            files = worker.files.upload(self.id, trial_file_name(self._lease, None))
        return files, self._weights.upload(score, has_files=bool(files)) if metrics.exists(objective) else None

    @functools.cached_property
    def _checkpointer(self) -> Checkpointer | None:
        worker, interval = self._worker, self._worker.search.checkpoint_interval
        if worker.context.is_in_process:
            return None
        policy = functools.partial(SavePolicy, interval, every_epochs=0 if interval else 1, free_seconds=0)
        return Checkpointer(self._store, policy, worker.user.code, self._say, worker.client.is_leader)

    def _say(self, text: str) -> None:
        self._worker.context.run.say(f"trial {self.id}: {text}" if self._checkpoint else text)

    def _warn_of_unused_values(self) -> None:
        given = {name for point in self._worker.search.first_points or () for name in point} & self._given
        for name in sorted(given - {hp.name for hp in self.trial.hyperparameters.space}):
            self._worker.context.run.say(f"WARNING: first_points has {name!r}, which its trial never declared.")
