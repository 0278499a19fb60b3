"""The process that runs trials: the user's own `tuner.search()`, with the coordinator as its oracle."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import tensorflow as tf

from tfx_flock.compat import multiworker
from tfx_flock.errors import ConfigError, JobError
from tfx_flock.processes import activity
from tfx_flock.recovery import calls
from tfx_flock.recovery.notice import NOTICE
from tfx_flock.runtime.program import Context, Ending, Stage
from tfx_flock.search import messages
from tfx_flock.search.client import Client, Unreachable
from tfx_flock.search.coordinator import HOLD_SECONDS
from tfx_flock.storage.invocation import SearchPlan
from tfx_flock.tuner import outputs, programs, user_tuner
from tfx_flock.tuner.group import Group, Retire
from tfx_flock.tuner.trial_loop import TrialLoop

_P = ParamSpec("_P")
_T = TypeVar("_T")


def work(context: Context[SearchPlan], program: programs.RunTrials) -> Ending:
    search = context.plan.settings
    client = Client(program.address, context.invocation.token, search.startup_timeout, lease=search.lease_timeout)
    strategy = None
    if context.has_peers:
        multiworker.install()
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    NOTICE.listen()
    with user_tuner.keras_tuner_mended(), calls.watching():
        try:
            user = user_tuner.build(context, may_search=context.name == programs.worker_name(0) and not strategy)
        except user_tuner.SearchesElsewhere:
            if strategy:
                raise ConfigError(
                    "tuner_fn calls tuner.search() itself, which Search(workers_per_trial=...) cannot divide. "
                    "Remove the call: the Tuner makes it, with fit_kwargs."
                ) from None
            return Ending.DONE
        if user.has_searched:
            search_alone(context, user)
            return Ending.DONE
        if strategy:
            user.tuner.distribution_strategy = strategy
            if hypermodel := user.tuner.hypermodel:  # A subclass's `run_trial` often builds the model itself.
                hypermodel.build = functools.partial(_in_scope, strategy, hypermodel.build)
        context.reach(Stage.READY)  # Before any call, as the coordinator may be away for long.
        # The coordinator should know why the last worker here died before it hears of a replacement.
        if program.dead:
            client.call(messages.Heartbeat([], program.dead, program.stalled))
        if search.trial_timeout and not context.run.place.is_nearby:
            threading.Thread(target=_tell_of_waits, args=(client, program.worker), daemon=True).start()
        group = Group(client, strategy, program.is_leader)
        loop = TrialLoop(context, user, group, program.worker, search, is_replaceable=True)
        NOTICE.farewells += [loop.bench.uploads.finish, functools.partial(_leave, loop, client)]
        return take_part(loop, client)


def take_part(loop: TrialLoop, client: Client) -> Ending:
    ending = Ending.DONE
    try:
        loop.run()
    except Retire:
        ending = Ending.RETIRED
    _leave(loop, client)
    return ending


def _tell_of_waits(client: Client, worker: str) -> None:
    while True:
        time.sleep(HOLD_SECONDS / 4)
        if activity.seconds_at_rest() > HOLD_SECONDS / 4:
            with contextlib.suppress(Unreachable):
                client.call(messages.Heartbeat([], {}, held_up=[worker]), patience=1)


def _leave(loop: TrialLoop, client: Client) -> None:
    if loop.bench.group.is_leader:
        with contextlib.suppress(Unreachable):
            client.call(messages.Leave(loop.bench.worker), patience=1)


def search_alone(context: Context[SearchPlan], user: user_tuner.UserTuner) -> None:
    """Ends a search that `tuner_fn` began, as the stock executor would."""
    context.run.announce(
        "serial",
        "WARNING: tuner_fn called tuner.search() itself, so the search was NOT PARALLEL. It has no journal or report, "
        "and Search's settings and warm_start had no effect. Remove the call: the Tuner makes it, with fit_kwargs.",
    )
    tuner = user.tuner
    tuner.search(**user.fit_kwargs)
    NOTICE.leave_if_upset()
    trials = tuner.oracle.get_best_trials(len(tuner.oracle.trials))
    ranked = [trial for trial in trials if trial.status == "COMPLETED" and math.isfinite(trial.score)]
    if not ranked:
        raise JobError(f"No trial completed. {next((trial.message for trial in trials if trial.message), '')}")
    outputs.publish(context, ranked, user.chosen_hyperparameters(), has_journal=False)


def _in_scope(strategy: tf.distribute.Strategy, build: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    with strategy.scope():
        return build(*args, **kwargs)
