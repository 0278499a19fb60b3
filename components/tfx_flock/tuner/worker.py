"""The process that runs trials: the user's own `tuner.search()`, with the chief as its oracle."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import tensorflow as tf
import threadpoolctl

from tfx_flock.compat import keras3_multiworker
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
        keras3_multiworker.install()
        group = SynchronousGroup(client, tf.distribute.MultiWorkerMirroredStrategy(), task.details["is_leader"])
    user = user_tuner.build(task)
    if group.strategy is not None:
        user.tuner.distribution_strategy = group.strategy
    # The chief should know why the last worker here died before it hears of a replacement.
    if task.details["dead"]:
        client.call("heartbeat", {"alive": [], "dead": task.details["dead"]})
    Path(task.scratch, "ready").touch()
    try:
        run_trials(user, group, worker, task.run.state, search)
    except Retire:
        return Ending.RETIRED
    if group.is_leader:
        with contextlib.suppress(ChiefUnreachable):
            client.call("leave", {"worker": worker}, patience=1)
    return Ending.DONE


def run_trials(user: user_tuner.UserTuner, group: Group, worker: str, state: Location, search: Search) -> None:
    """Returns when the search has ended, and raises Retire if this worker should be replaced first."""
    tuner, keeps_files = user.tuner, user.needs_files
    proxy = OracleProxy(tuner.oracle, group, worker)
    files = TrialFiles(tuner, proxy, checkpoints_of(state))
    trials = Trials(proxy, files, group, keeps_files, search.checkpoint_interval)
    has_grown = _memory_watch()

    def after_trial(_request: dict[str, Any]) -> None:
        files.clear()
        if group.is_leader and has_grown():
            print("This worker's memory has grown, so a fresh one takes its place.")
            raise Retire

    proxy.on_start, proxy.on_finish, proxy.on_finished = trials.begin, trials.finish, after_trial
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


def _memory_watch() -> Callable[[], bool]:
    process, baseline = psutil.Process(), 0

    def has_grown() -> bool:
        nonlocal baseline
        held = process.memory_info().rss
        baseline = baseline or held
        return held > MEMORY_GROWTH * baseline

    return has_grown
