"""The process that runs trials: the user's own `tuner.search()`, with the chief as its oracle."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import tensorflow as tf
import threadpoolctl

from tfx_flock.compat import multiworker
from tfx_flock.compat import tuner as compat
from tfx_flock.oracles.proxy import OracleProxy, Retire
from tfx_flock.search.client import ChiefUnreachable, Client
from tfx_flock.search.session import checkpoints_of
from tfx_flock.settings.work import Search
from tfx_flock.steps.task import Ending, Task
from tfx_flock.storage import Location
from tfx_flock.training import fits
from tfx_flock.tuner import progress, user_tuner
from tfx_flock.tuner.group import Group, SynchronousGroup
from tfx_flock.tuner.trial_files import TrialFiles
from tfx_flock.tuner.trials import Trials

MEMORY_GROWTH = 1.3
"""A worker is replaced once it holds this multiple of what it held after its first trial."""


def work(task: Task) -> Ending:
    search = Search.from_json(task.invocation.plan["search"])
    worker = task.details["worker"]
    if threads := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]:
        threadpoolctl.threadpool_limits(int(threads))  # NumPy read the variable before the fork.
    client = Client(task.details["address"], task.invocation.token, search.startup_timeout)
    group = Group(client)
    if task.has_peers:
        multiworker.install()
        group = SynchronousGroup(client, tf.distribute.MultiWorkerMirroredStrategy(), task.details["is_leader"])
    user = user_tuner.build(task)
    if group.strategy is not None:
        user.tuner.distribution_strategy = group.strategy
        if hypermodel := user.tuner.hypermodel:  # A subclass's `run_trial` often builds the model itself.
            hypermodel.build = functools.partial(_in_scope, group.strategy, hypermodel.build)
    # The chief should know why the last worker here died before it hears of a replacement.
    if task.details["dead"]:
        client.call("heartbeat", {"alive": [], "dead": task.details["dead"]})
    Path(task.scratch, "ready").touch()
    ending = Ending.DONE
    try:
        run_trials(user, group, worker, task.run.state, search)
    except Retire:
        ending = Ending.RETIRED
    if group.is_leader:
        with contextlib.suppress(ChiefUnreachable):
            client.call("leave", {"worker": worker}, patience=1)
    return ending


def run_trials(user: user_tuner.UserTuner, group: Group, worker: str, state: Location, search: Search) -> None:
    """Returns when the search has ended, and raises Retire if this worker should be replaced first."""
    tuner, keeps_files = user.tuner, user.needs_files
    proxy = OracleProxy(tuner.oracle, group, worker)
    files = TrialFiles(tuner, proxy, checkpoints_of(state))
    trials = Trials(proxy, files, group, keeps_files, search.checkpoint_interval)
    memory = _Memory()

    def finish(request: dict[str, Any]) -> None:
        trials.finish(request)
        memory.measure()

    def between_trials() -> None:
        files.clear()
        if group.is_leader and memory.has_grown:
            print("This worker's memory has grown, so a fresh one takes its place.")
            raise Retire

    hooks = ("on_trial_end", "pre_create_trial", "save", "search")
    if group.strategy is None and all(getattr(type(tuner), name) is getattr(compat.BaseTuner, name) for name in hooks):
        proxy.asks_ahead = lambda: not memory.has_grown
    proxy.on_start, proxy.on_finish, proxy.between_trials = trials.begin, finish, between_trials
    tuner.oracle, tuner.tuner_id = proxy, worker.partition("/")[0]
    tuner.run_trial = functools.partial(trials.run, tuner.run_trial)
    if type(tuner).save is compat.BaseTuner.save:
        tuner.save = lambda: None  # It would write, after each trial, to a folder that nobody reads.
    compat.accept_both_kerases(tuner)
    progress.listener = trials.report
    try:
        with fits.intercepted(trials.fit):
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
