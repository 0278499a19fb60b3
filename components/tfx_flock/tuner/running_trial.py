"""One attempt at a trial, on the worker that holds it: its reports, its progress and its checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
import threading
import time
import traceback
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import keras
import keras_tuner
from keras_tuner.engine.hyperparameters import HyperParameter
from keras_tuner.engine.trial import Trial as KerasTrial

from tfx_flock import jsonable
from tfx_flock.compat import tuner as compat
from tfx_flock.compat.patching import patched
from tfx_flock.recovery import first_format, fits
from tfx_flock.recovery.keeper import Keeper
from tfx_flock.recovery.pace import Pace
from tfx_flock.recovery.resumable import Halted, Listener, ResumableFit
from tfx_flock.recovery.uploads import Uploads
from tfx_flock.runtime.program import Context, is_peer_error
from tfx_flock.schedulers import scoring, space
from tfx_flock.search import confirming, messages
from tfx_flock.search.events import Outcome, Report
from tfx_flock.search.rungs import Rungs
from tfx_flock.search.session import trial_file_name, weights_file_name
from tfx_flock.search.space import Space
from tfx_flock.settings.work import Search
from tfx_flock.storage.invocation import SearchPlan
from tfx_flock.storage.notes import Epoch
from tfx_flock.tuner import progress
from tfx_flock.tuner.best_weights import BestWeights
from tfx_flock.tuner.course import Hindsight
from tfx_flock.tuner.group import Group
from tfx_flock.tuner.known_space import KnownSpace
from tfx_flock.tuner.reporter import Reporter
from tfx_flock.tuner.trial_files import TrialFiles
from tfx_flock.tuner.trial_shelf import TrialShelf

_OUTCOMES = {"COMPLETED": Outcome.COMPLETED, "FAILED": Outcome.REJECTED}
_QUIET_SECONDS = 1.0


@dataclass(frozen=True)
class Workbench:
    """What a worker keeps from one trial to the next."""

    worker: str
    group: Group
    space: KnownSpace
    files: TrialFiles
    objective: keras_tuner.Objective
    keeps_files: bool
    code: str
    context: Context[SearchPlan]
    uploads: Uploads
    search: Search
    hindsight: Hindsight = field(default_factory=Hindsight)


class RunningTrial:
    """Holds its reports until it ends, so that an attempt counts whole or not at all."""

    def __init__(self, assignment: messages.Assignment, bench: Workbench) -> None:
        self._assignment, self._bench, self._objective = assignment, bench, bench.objective
        self._lease = (bench.worker, assignment.trial, assignment.attempt)
        bench.space.learn(assignment.space)
        self.id = assignment.trial
        self.trial = KerasTrial(space.container(bench.space.hps[: assignment.space_size], assignment.values), self.id)
        self._reports: list[Report] = []
        self._variants: Space = []
        self._told_size = assignment.space_size
        rungs = Rungs.of(bench.search) if bench.search.pruner and not confirming.round_of(self.id) else None
        self.reporter = Reporter(
            self._lease, bench.group, bench.objective, rungs, bench.hindsight, self._declare, bench.context.run.say
        )
        self._pace = Pace(bench.search.checkpoint_interval, 0.0, time.monotonic)
        lease = messages.Lease(*self._lease)
        self._shelf = TrialShelf(bench.context, bench.uploads, lease, self.directory, bench.group.tell)
        self._keeper: Keeper | None = None
        self._is_fitting = False
        keeps_weights = bench.search.keep_best and not confirming.round_of(self.id)
        self._weights = BestWeights(lambda: self._shelf.folder / "best", bench.objective) if keeps_weights else None
        if assignment.checkpoint:
            self._shelf.rewind_generators()
        self._must_declare = threading.Event()
        if assignment.declare:
            self._must_declare.set()
            self._declare_when_quiet(len(self.trial.hyperparameters.space))

    def directory(self) -> Path:
        try:
            return self._bench.files.directory(self.id, lambda: self._assignment.checkpoint)
        except (FileNotFoundError, zipfile.BadZipFile) as error:
            self._say(f"WARNING: it starts again, as its checkpoint cannot be read: {error!r}")
            return self._bench.files.directory(self.id)

    def on_declaration(self, hp: HyperParameter) -> None:
        self._variants += filter(None, [self._bench.space.new_variant(hp)])
        if (size := len(self.trial.hyperparameters.space)) > self._told_size:
            self._told_size = size
            self._bench.group.tell(messages.Declare(*self._lease, self._declarations(), is_complete=False))

    def report(self, metrics: Mapping[str, float], step: int) -> None:
        if missing := set(space.describe_objective(self._objective).parts) - set(metrics):
            raise ValueError(f"The objective {sorted(missing)} is not among the trial's metrics: {sorted(metrics)}.")
        if not 0 <= step <= messages.MAX_STEP:
            raise ValueError(f"update_trial(step={step!r}): the step must be a whole number from 0.")
        self._reports.append(Report(int(step), {str(name): float(value) for name, value in metrics.items()}))
        scoring.track(self.trial, self._reports[-1], self._objective)
        self._declare()

    def on_own_best_epoch(self, model: keras.Model, value: float) -> None:
        """A custom loop has told keras-tuner's callback of it."""
        if not self._is_fitting:
            self._offer(model, value if math.isfinite(value) else None, is_ending=not math.isfinite(value))

    def metrics_when_pruned(self) -> dict[str, float]:
        names = self._objective.name, *space.describe_objective(self._objective).parts
        return dict.fromkeys(names, self.reporter.best_value)

    def fit(self, fit: fits.Fit) -> fits.History:
        group = self._bench.group
        if group.strategy and not isinstance(fit.model.distribute_strategy, type(group.strategy)):
            raise keras_tuner.errors.FatalValueError(
                "With Search(workers_per_trial=...), this model would be trained once on each worker. "
                "Build it in the hypermodel, or inside `with self.distribution_strategy.scope():`."
            )
        self._declare()
        reporter, folder = self.reporter, self._shelf.folder / f"fit-{self.reporter.course.fits}"
        reporter.begin_fit(fit)
        self._recall(earlier := first_format.restore(fit, folder, self._say), fit)
        self._shelf.holds_back = False
        self._keeper = self._keeper or Keeper(self._shelf, self._pace, self._bench.code, self._say, group.is_leader)
        on_epoch, on_end = functools.partial(self._on_epoch, fit), functools.partial(self._on_end, fit)
        listener = Listener(on_epoch, self._wants_checkpoint, on_end, reporter.on_step)
        with contextlib.suppress(Halted), patched(self, "_is_fitting", True):
            history = ResumableFit(fit, self._keeper, listener).run()
        if reporter.is_pruned:
            raise progress.TrialPruned
        first_format.prepend(earlier, history)
        return history

    def result(self, status: str, trial: KerasTrial) -> messages.Finish:
        """Ends the attempt, which has keras-tuner's `status`, and stores its files if they may be needed."""
        self._must_declare.clear()
        self._bench.uploads.finish()
        outcome, checkpoint, weights = _OUTCOMES.get(status, Outcome.ERROR), None, None
        if outcome is Outcome.COMPLETED and self.reporter.is_pruned:
            outcome = Outcome.PRUNED
        elif outcome is Outcome.COMPLETED:
            self.reporter.end()
            self._warn_of_unused_values()
            weights = self._upload_weights()
            if self._bench.keeps_files and self._bench.group.is_leader:
                checkpoint = self._bench.files.upload(self.id, trial_file_name(messages.Lease(*self._lease), None))
        message = str(trial.message).encode(errors="replace").decode()[-messages.MAX_MESSAGE_CHARACTERS :]
        try:
            values = jsonable.plain(trial.hyperparameters.values)
        except (TypeError, ValueError) as error:
            return self._rejection(f"is not JSON ({error}). Hyperparameters must be numbers, text, or lists of those")
        return self._within_limit(
            messages.Finish(
                *self._lease,
                outcome=outcome,
                values=values,
                declarations=self._declarations(),
                reports=self._reports,
                message=message if trial.message else None,
                checkpoint=checkpoint,
                weights=weights,
            )
        )

    def _within_limit(self, result: messages.Finish) -> messages.Finish:
        """The coordinator would refuse a larger one, and that would end the whole search."""
        limit, megabytes = messages.MAX_REQUEST_BYTES - 2**10, messages.MAX_REQUEST_BYTES // 2**20
        if len(jsonable.encode(result)) <= limit:
            return result
        needed = {self._objective.name, *space.describe_objective(self._objective).parts}
        reports = [Report(r.step, {k: v for k, v in r.metrics.items() if k in needed}) for r in result.reports]
        if len(jsonable.encode(smaller := dataclasses.replace(result, reports=reports))) > limit:
            return self._rejection(f"is over {megabytes} MB. Report fewer steps, or use smaller values")
        logging.getLogger(__name__).warning(
            "A trial reported over %d MB of metrics, so only its objective is kept.", megabytes
        )
        return smaller

    def _rejection(self, problem: str) -> messages.Finish:
        return messages.Finish(*self._lease, Outcome.REJECTED, message=f"The trial's result {problem}.")

    def _say(self, text: str) -> None:
        self._bench.context.run.say(f"trial {self.id}: {text}" if self._assignment.checkpoint else text)

    def _on_end(self, fit: fits.Fit, epoch: Epoch) -> None:
        self._offer(fit.model, self.reporter.value_in(epoch.logs), is_ending=True)

    def _offer(self, model: keras.Model, value: float | None, is_ending: bool) -> None:
        if self._weights is None or self.reporter.is_pruned:
            return
        try:
            course = self.reporter.course
            self._weights.offer(model, (2 * course.fits + (not self._is_fitting), course.models), value, is_ending)
        except Exception as error:
            if is_peer_error(traceback.format_exc()):
                raise
            self._weights = None  # An earlier epoch's must not pass for the best.
            self._bench.context.run.say(f"WARNING: a trial's weights could not be kept: {error!r:.500}")

    def _upload_weights(self) -> str | None:
        """If they can still be among the best."""
        bench, name = self._bench, self._objective.name
        if not (self._weights and bench.group.is_leader and self.trial.metrics.exists(name)):
            return None
        score, lease = float(self.trial.metrics.get_best_value(name)), messages.Lease(*self._lease)
        if (file := self._weights.choose(score)) is None:
            bench.context.run.say(
                "WARNING: Search(keep_best=...) has no weights of a trial, as it called neither a Keras model's `fit` "
                "nor the `on_epoch_end` of the callbacks that it was given."
            )
        if not (
            file and math.isfinite(score) and bench.group.line.call(messages.Rank(*self._lease, score)).is_possible
        ):
            return None
        (bench.context.run.state.trial_files / weights_file_name(lease)).take(file, durable=True)
        return weights_file_name(lease)

    def _warn_of_unused_values(self) -> None:
        hps, points = self.trial.hyperparameters, self._bench.search.first_points or ()
        given = {name for point in points for name in point} & set(self._assignment.values)
        for name in sorted(given - {hp.name for hp in hps.space}):
            self._bench.context.run.say(f"WARNING: first_points has {name!r}, which its trial never declared.")

    def _on_epoch(self, fit: fits.Fit, epoch: Epoch, is_restored: bool) -> bool:
        self._shelf.holds_back = epoch.is_last
        if not is_restored and (value := self.reporter.value_in(epoch.logs)) is not None:
            self._offer(fit.model, value, is_ending=False)
        return self.reporter.on_epoch(epoch, is_restored)

    def _wants_checkpoint(self, epoch: Epoch) -> bool:
        """A later fit's checkpoint is of little use without this one's last."""
        return not self._bench.search.checkpoint_interval or (epoch.is_last and self._pace.is_affordable)

    def _recall(self, epochs: first_format.Epochs, fit: fits.Fit) -> None:
        """So that a worse epoch cannot replace the best weights that a version 1 checkpoint has."""
        for _, logs in epochs:
            if (value := self.reporter.value_in(logs)) is None:
                continue
            self.reporter.note_value(value)
            for saver in fit.callbacks:
                if isinstance(saver, compat.SaveBestEpoch) and self._objective.better_than(value, saver.best_value):
                    saver.best_value = value

    def _declarations(self) -> Space:
        return space.to_declarations(self.trial.hyperparameters.space[self._assignment.space_size :]) + self._variants

    def _declare(self) -> None:
        """Releases the other workers, if they wait to hear which hyperparameters this trial declares."""
        if self._must_declare.is_set():
            self._must_declare.clear()
            self._bench.group.tell(messages.Declare(*self._lease, self._declarations()))

    def _declare_when_quiet(self, size: int) -> None:
        """A trial that never calls `fit` or reports gives no other sign that it has declared all it will."""

        def check() -> None:
            if 0 < (now := len(self.trial.hyperparameters.space)) == size:
                self._declare()
            elif self._must_declare.is_set():
                self._declare_when_quiet(now)

        timer = threading.Timer(_QUIET_SECONDS, check)
        timer.daemon = True
        timer.start()
