"""The process that runs trials: the user's own `tuner.search()`, with the chief as its oracle."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import tensorflow as tf
import threadpoolctl

from tfx_flock.compat import hyperparameters, multiworker
from tfx_flock.compat import tuner as compat
from tfx_flock.errors import ConfigError, JobError
from tfx_flock.oracles.proxy import OracleProxy, Retire
from tfx_flock.search.client import ChiefUnreachable, Client
from tfx_flock.search.session import checkpoints_of
from tfx_flock.settings.work import Search
from tfx_flock.steps.task import Ending, Task
from tfx_flock.training import fits
from tfx_flock.tuner import layout, outputs, progress, user_tuner
from tfx_flock.tuner.group import Group, SynchronousGroup
from tfx_flock.tuner.trial_files import TrialFiles
from tfx_flock.tuner.trials import Trials

MEMORY_GROWTH = 1.3
"""A worker is replaced once it holds this multiple of what it held after its first trial."""


class _Dismissed(BaseException):
    """Unwinds `search()` after the last trial, in each worker but the one that runs what follows it."""


def work(task: Task) -> Ending:
    search = Search.from_json(task.invocation.plan["search"])
    if threads := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]:
        threadpoolctl.threadpool_limits(int(threads))  # NumPy read the variable before the fork.
    client = Client(task.details["address"], task.invocation.token, search.startup_timeout)
    group = Group(client)
    if task.has_peers:
        multiworker.install()
        group = SynchronousGroup(client, tf.distribute.MultiWorkerMirroredStrategy(), task.details["is_leader"])
    with user_tuner.keras_tuner_mended():
        try:
            user = user_tuner.build(task, may_search=task.name == "worker-0" and not task.has_peers)
        except user_tuner.SearchesElsewhere:
            if task.has_peers:
                raise ConfigError(
                    "tuner_fn calls tuner.search() itself, which Search(workers_per_trial=...) cannot divide. "
                    "Remove the call: the Tuner makes it, with fit_kwargs."
                ) from None
            return Ending.DONE
        if user.has_searched:
            search_alone(task, user)
            return Ending.DONE
        if group.strategy is not None:
            user.tuner.distribution_strategy = group.strategy
            if hypermodel := user.tuner.hypermodel:  # A subclass's `run_trial` often builds the model itself.
                hypermodel.build = functools.partial(_in_scope, group.strategy, hypermodel.build)
        # The chief should know why the last worker here died before it hears of a replacement.
        if task.details["dead"]:
            client.call("heartbeat", {"alive": [], "dead": task.details["dead"]})
        Path(task.scratch, "ready").touch()
        return take_part(task, user, group, client, search, _Memory())


def take_part(
    task: Task, user: user_tuner.UserTuner, group: Group, client: Client, search: Search, memory: _Memory | None
) -> Ending:
    """Runs trials until the search has ended, or until this worker should be replaced."""
    ending = Ending.DONE
    try:
        _run_trials(task, user, group, search, memory)
        if user.has_closing_work:
            chosen = user.tuner.get_best_hyperparameters()[0] if user.overrides("get_best_hyperparameters") else None
            group.call("conclude", {"best": chosen.get_config() if chosen is not None else None})
    except _Dismissed:
        pass
    except Retire:
        ending = Ending.RETIRED
    if group.is_leader:
        with contextlib.suppress(ChiefUnreachable):
            client.call("leave", {"worker": task.details["worker"]}, patience=1)
    return ending


def search_alone(task: Task, user: user_tuner.UserTuner) -> None:
    """Ends a search that `tuner_fn` began, as the stock executor would."""
    task.run.notice(
        "serial",
        "WARNING: tuner_fn called tuner.search() itself, so the search was NOT PARALLEL. It has no journal or report, "
        "and Search's settings and warm_start had no effect. Remove the call: the Tuner makes it, with fit_kwargs.",
    )
    tuner = user.tuner
    tuner.search(**user.fit_kwargs)
    trials = tuner.oracle.get_best_trials(len(tuner.oracle.trials))
    ranked = [trial for trial in trials if trial.status == "COMPLETED" and math.isfinite(trial.score)]
    if not ranked:
        raise JobError(f"No trial completed. {next((trial.message for trial in trials if trial.message), '')}")
    chosen = tuner.get_best_hyperparameters()[0] if user.overrides("get_best_hyperparameters") else None
    outputs.publish(task, ranked, chosen.get_config() if chosen is not None else None, None)


def _run_trials(task: Task, user: user_tuner.UserTuner, group: Group, search: Search, memory: _Memory | None) -> None:
    tuner, worker = user.tuner, task.details["worker"]
    slot = worker.partition("/")[0]
    proxy = OracleProxy(tuner.oracle, group, worker)
    files = TrialFiles(tuner, proxy, checkpoints_of(task.run.state), Path(task.scratch))
    trials = Trials(proxy, files, group, user.needs_files, search.checkpoint_interval)

    def finish(request: dict[str, Any]) -> None:
        trials.finish(request)
        if memory:
            memory.measure()

    def between_trials() -> None:
        files.clear()
        if group.is_leader and memory and memory.has_grown:
            print("This worker's memory has grown, so a fresh one takes its place.")
            raise Retire

    def stop() -> None:
        if slot != layout.slot_name(0, search.workers_per_trial):
            raise _Dismissed
        Path(task.scratch, "closing").touch()

    if group.strategy is None and not user.overrides("on_trial_end", "pre_create_trial", "save", "search"):
        proxy.asks_ahead = lambda: not (memory and memory.has_grown)
    proxy.on_start, proxy.on_finish, proxy.between_trials, proxy.on_stop = trials.begin, finish, between_trials, stop
    tuner.oracle, tuner.tuner_id = proxy, slot
    tuner.run_trial = functools.partial(trials.run, tuner.run_trial)
    if not user.overrides("save"):
        tuner.save = lambda: None  # It would write, after each trial, to a folder that nobody reads.
    progress.listener = trials.report
    try:
        with (
            fits.intercepted(trials.fit),
            hyperparameters.watching_declarations(proxy.notice),
            # Where nothing can read those weights, writing them can cost more than a short epoch.
            contextlib.nullcontext() if user.needs_files else compat.without_saving_best_epochs(),
        ):
            tuner.search(**user.fit_kwargs)
    finally:
        progress.listener = None


def _in_scope(strategy: Any, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with strategy.scope():
        return build(*args, **kwargs)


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
