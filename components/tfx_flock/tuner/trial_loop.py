"""Takes one trial after another from the coordinator, for the user's own `tuner.search()`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import keras_tuner
from keras_tuner.engine.hyperparameters import HyperParameter
from keras_tuner.engine.trial import Trial as KerasTrial

from tfx_flock.compat import hyperparameters, table
from tfx_flock.compat import tuner as compat
from tfx_flock.compat.patching import Patch, patched, together
from tfx_flock.errors import EndlessData
from tfx_flock.frameworks.keras import fits
from tfx_flock.processes import activity, memory
from tfx_flock.recovery.notice import NOTICE
from tfx_flock.runtime import logs
from tfx_flock.runtime.program import Milestone
from tfx_flock.schedulers import space
from tfx_flock.search import confirming, messages
from tfx_flock.storage.stores.base import StorageError
from tfx_flock.tuner import mistakes, names, progress
from tfx_flock.tuner.gang_client import Retire
from tfx_flock.tuner.proxy import OracleProxy
from tfx_flock.tuner.running_trial import RunningTrial
from tfx_flock.tuner.worker_state import WorkerState

_P = ParamSpec("_P")
_T = TypeVar("_T")

_WAIT = messages.NoTrial("wait")


class _Dismissed(BaseException):
    """Unwinds `search()` after the last trial, in each worker but the one that runs what follows it."""


class TrialLoop:
    """One worker's run of `tuner.search()`, with the coordinator as the source of its trials."""

    def __init__(self, worker: WorkerState) -> None:
        self.worker, self._context = worker, worker.context
        self.running: RunningTrial | None = None
        self._has_last_word = messages.slot_of(worker.name) == names.slot_name(0, worker.search.workers_per_trial)
        can_be_replaced = worker.client.is_leader and not worker.context.is_in_process
        self._memory = memory.Growth() if can_be_replaced else None

    def __deepcopy__(self, _memo: object) -> TrialLoop:
        """keras-tuner copies each callback, and a callback may hold the tuner."""
        return self

    def run(self) -> None:
        """Returns once the search has ended. Raises Retire if this worker should be replaced first."""
        user = self.worker.user
        with contextlib.suppress(_Dismissed), self._attached():
            user.tuner.search(**user.fit_kwargs)
            NOTICE.exit_if_interrupted()
            if user.has_closing_work:
                self.worker.client.tell(messages.Conclude(user.chosen_hyperparameters()))

    def start_trial(self) -> KerasTrial | None:
        """None once there are no more."""
        if NOTICE.is_given:
            NOTICE.exit()
        self.worker.files.clear()
        self._retire_if_grown()
        reply: messages.Assignment | messages.NoTrial = _WAIT
        while reply == _WAIT:
            reply = self.worker.client.ask(
                messages.Ask(self.worker.name, len(self.worker.space.hps), self.worker.max_trials)
            )
        if isinstance(reply, messages.Assignment):
            self._mark_log(logs.trial_mark(reply.trial, reply.attempt))
            self.running = RunningTrial(reply, self.worker)
            return self.running.trial
        if reply.answer == "retire":
            raise Retire
        if not self._has_last_word:
            raise _Dismissed
        self._context.reach(Milestone.CLOSING)
        return None

    def end_trial(self, running: RunningTrial, status: str, trial: KerasTrial) -> messages.Finish:
        NOTICE.exit_if_unfinished()
        result = running.result(status, trial)
        self._mark_log(logs.END_MARK)
        if self._memory:
            self._memory.measure()
        self.worker.client.finish(result)
        self.running = None
        return result

    def _mark_log(self, mark: str) -> None:
        if not self._context.is_in_process:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
                os.write(1, f"{mark}\n".encode())

    def _retire_if_grown(self) -> None:
        """A search with one worker is the stock search only while that worker lasts, so it stays while it can."""
        if not (self._memory and self._memory.has_grown):
            return
        if self._context.plan.parallel_trials > 1:
            print("This worker's memory has grown, so a fresh one takes its place.")
            raise Retire
        if memory.is_scarce():
            self._context.run.say(
                "WARNING: memory is running out, so a fresh worker takes over. It calls tuner_fn again, so "
                "random generators and the tuner's own attributes start afresh."
            )
            raise Retire

    def _attached(self) -> Patch:
        """Every change that a worker makes to the user's tuner, and to what its trials call."""
        tuner = self.worker.user.tuner
        fits.intercept(self._context.patches, lambda fit: self.running.fit(fit) if self.running else fit.run())
        return together(
            patched(tuner, "oracle", OracleProxy(tuner.oracle, self)),
            patched(tuner, "tuner_id", messages.slot_of(self.worker.name)),
            patched(tuner, "run_trial", functools.partial(self._run_trial, tuner.run_trial)),
            patched(tuner, "get_trial_dir", self._trial_directory),
            hyperparameters.watching_declarations(self._on_declaration),
            progress.reported_to(self._on_progress),
            compat.watching_best_epochs(self._on_best_epoch),
        )

    def _run_trial(self, run_trial: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T | dict[str, float]:
        if (running := self.running) is None:
            return run_trial(*args, **kwargs)
        again = confirming.round_of(running.id)
        try:
            fresh_seeds = self._context.patches.applied(table.FRESH_SEEDS, again) if again else contextlib.nullcontext()
            with fresh_seeds, running.session.running():
                result = run_trial(*args, **kwargs)
            if not running.reporter.is_pruned:
                self._check_objective(running, result)
                return result
        except EndlessData as error:
            raise mistakes.FatalMistake(str(error)) from None
        except StorageError as error:  # No fault of this trial, which may be the best.
            raise keras_tuner.errors.FatalRuntimeError(str(error)) from error
        except SystemExit as request:
            NOTICE.exit_if_interrupted()
            raise RuntimeError(f"The trial called sys.exit({request.code!r}).") from request
        except (progress.TrialPruned, Exception):
            # A fit that was stopped in a thread of its own leaves the rest of the trial without its result.
            if not running.reporter.is_pruned:
                raise
        return dict.fromkeys(sorted(running.objectives), running.reporter.best_value)

    def _check_objective(self, running: RunningTrial, result: object) -> None:
        objective = space.describe_objective(self.worker.objective)
        if running.trial.metrics.exists(objective.name):
            return
        if problem := mistakes.missing_objective(objective, result):
            # Once a trial has had the metric, its absence may depend on the hyperparameters.
            has_any_had_it = self.worker.client.connection.call(messages.GetTrials(best=1)).trials
            raise ValueError(problem) if has_any_had_it else mistakes.FatalMistake(problem)

    def _trial_directory(self, trial_id: object) -> str:
        if self.running and self.running.id == str(trial_id):
            return str(self.running.directory())

        def find_checkpoint() -> str | None:
            found = self.worker.client.connection.call(messages.GetTrials(trial=str(trial_id))).trials
            return found[0].checkpoint if found else None

        return str(self.worker.files.directory(str(trial_id), find_checkpoint))

    def _on_declaration(self, hp: HyperParameter) -> None:
        if self.running:
            self.running.declarer.on_declaration(hp)

    def _on_best_epoch(self, model: fits.Model, value: float) -> None:
        if self.running:
            self.running.on_own_best_epoch(model, value)

    def _on_progress(self, step: int, value: float, metrics: dict[str, float]) -> None:
        NOTICE.exit_if_interrupted()
        activity.beat()
        if self.running:
            self.running.reporter.on_own_report(step, value, metrics)
