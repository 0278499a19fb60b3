"""Takes one trial after another from the coordinator, for the user's own `tuner.search()`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import keras
import keras_tuner
import psutil
from keras_tuner.engine.hyperparameters import HyperParameter
from keras_tuner.engine.trial import Trial as KerasTrial

from tfx_flock.compat import generators, hyperparameters
from tfx_flock.compat import tuner as compat
from tfx_flock.compat.patching import patched
from tfx_flock.processes import activity
from tfx_flock.recovery import fits
from tfx_flock.recovery.notice import NOTICE
from tfx_flock.recovery.uploads import Uploads
from tfx_flock.runtime import logs
from tfx_flock.runtime.program import Context, Stage
from tfx_flock.search import confirming, messages
from tfx_flock.settings.work import Search
from tfx_flock.storage.invocation import SearchPlan
from tfx_flock.storage.stores.base import StorageError
from tfx_flock.tuner import programs, progress
from tfx_flock.tuner.group import Group, Retire
from tfx_flock.tuner.known_space import KnownSpace
from tfx_flock.tuner.proxy import OracleProxy
from tfx_flock.tuner.running_trial import RunningTrial, Workbench
from tfx_flock.tuner.trial_files import TrialFiles
from tfx_flock.tuner.user_tuner import UserTuner

_P = ParamSpec("_P")
_T = TypeVar("_T")

MEMORY_GROWTH = 1.3
"""A worker is replaced once it holds this multiple of what it held after its first trial."""
_WAIT = messages.NoTrial("wait")


class _Dismissed(BaseException):
    """Unwinds `search()` after the last trial, in each worker but the one that runs what follows it."""


class TrialLoop:
    def __init__(
        self,
        context: Context[SearchPlan],
        user: UserTuner,
        group: Group,
        worker: str,
        search: Search,
        is_replaceable: bool,
    ) -> None:
        tuner = user.tuner
        self._context, self._user, self._has_log = context, user, is_replaceable
        self.bench = Workbench(
            worker,
            group,
            KnownSpace(len(tuner.oracle.hyperparameters.space)),
            TrialFiles(tuner.get_trial_dir, context.run.state.trial_files, context.scratch),
            tuner.oracle.objective,
            user.needs_files,
            user.code,
            context,
            Uploads(context.is_beside_state, search.checkpoint_interval),
            search,
        )
        self.running: RunningTrial | None = None
        self.max_trials: int | None = None
        self._is_closer = messages.slot_of(worker) == programs.slot_name(0, search.workers_per_trial)
        self._memory = _Memory() if is_replaceable and group.is_leader else None

    def __deepcopy__(self, _memo: object) -> TrialLoop:
        """keras-tuner copies each callback, and a callback may hold the tuner."""
        return self

    def run(self) -> None:
        """Returns once the search has ended. Raises Retire if this worker should be replaced first."""
        user = self._user
        with contextlib.suppress(_Dismissed), self._attached():
            user.tuner.search(**user.fit_kwargs)
            NOTICE.leave_if_upset()
            if user.has_closing_work:
                self.bench.group.tell(messages.Conclude(user.chosen_hyperparameters()))

    def start_trial(self) -> KerasTrial | None:
        """None once there are no more."""
        if NOTICE.is_given:
            NOTICE.leave()
        self.bench.files.clear()
        if self._has_grown:
            print("This worker's memory has grown, so a fresh one takes its place.")
            raise Retire
        reply: messages.Assignment | messages.NoTrial = _WAIT
        while reply == _WAIT:
            reply = self.bench.group.ask(messages.Ask(self.bench.worker, len(self.bench.space.hps), self.max_trials))
        if isinstance(reply, messages.Assignment):
            self._mark_log(logs.trial_mark(reply.trial, reply.attempt))
            self.running = RunningTrial(reply, self.bench)
            return self.running.trial
        if reply.answer == "retire":
            raise Retire
        if not self._is_closer:
            raise _Dismissed
        self._context.reach(Stage.CLOSING)
        return None

    def end_trial(self, running: RunningTrial, status: str, trial: KerasTrial) -> messages.Finish:
        NOTICE.leave_if_upset()
        result = running.result(status, trial)
        self._mark_log(logs.END_MARK)
        if self._memory:
            self._memory.measure()
        self.bench.group.finish(result)
        self.running = None
        return result

    def _mark_log(self, mark: str) -> None:
        if self._has_log:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
                os.write(1, f"{mark}\n".encode())

    @property
    def _has_grown(self) -> bool:
        return self._memory is not None and self._memory.has_grown

    @contextlib.contextmanager
    def _attached(self) -> Iterator[None]:
        """Every change that a worker makes to the user's tuner, and to what its trials call."""
        tuner = self._user.tuner
        with contextlib.ExitStack() as changes:
            for change in (
                patched(tuner, "oracle", OracleProxy(tuner.oracle, self)),
                patched(tuner, "tuner_id", messages.slot_of(self.bench.worker)),
                patched(tuner, "run_trial", functools.partial(self._run_trial, tuner.run_trial)),
                patched(tuner, "get_trial_dir", self._trial_directory),
                hyperparameters.watching_declarations(self._on_declaration),
                fits.intercepted(lambda fit: self.running.fit(fit) if self.running else fit.run()),
                progress.reported_to(self._on_progress),
                compat.watching_best_epochs(self._on_best_epoch),
            ):
                changes.enter_context(change)
            yield

    def _run_trial(self, run_trial: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T | dict[str, float]:
        again = confirming.round_of(self.running.id) if self.running else 0
        try:
            with generators.shifted(again) if again else contextlib.nullcontext():
                return run_trial(*args, **kwargs)
        except progress.TrialPruned:
            assert self.running
            return self.running.metrics_when_pruned()
        except StorageError as error:  # No fault of this trial, which may be the best.
            raise keras_tuner.errors.FatalRuntimeError(str(error)) from error
        except SystemExit as request:
            NOTICE.leave_if_upset()
            raise RuntimeError(f"The trial called sys.exit({request.code!r}).") from request

    def _trial_directory(self, trial_id: object) -> str:
        if self.running and self.running.id == str(trial_id):
            return str(self.running.directory())

        def find_checkpoint() -> str | None:
            found = self.bench.group.line.call(messages.Look(trial=str(trial_id))).trials
            return found[0].checkpoint if found else None

        return str(self.bench.files.directory(str(trial_id), find_checkpoint))

    def _on_declaration(self, hp: HyperParameter) -> None:
        if self.running:
            self.running.on_declaration(hp)

    def _on_best_epoch(self, model: keras.Model, value: float) -> None:
        if self.running:
            self.running.on_own_best_epoch(model, value)

    def _on_progress(self, step: int, value: float, metrics: dict[str, float]) -> None:
        NOTICE.leave_if_upset()
        activity.beat()
        if self.running:
            self.running.reporter.on_own_report(step, value, metrics)


class _Memory:
    def __init__(self) -> None:
        self._process, self._baseline, self._next_look = psutil.Process(), 0, 0.0
        self.has_grown = False

    def measure(self) -> None:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + 0.05
            held = self._process.memory_info().rss
            self._baseline = self._baseline or held
            self.has_grown = held > MEMORY_GROWTH * self._baseline
