"""The process that runs trials: the user's own `tuner.search()`, with the coordinator as its oracle."""

from __future__ import annotations

import contextlib
import functools
import math
import secrets
import threading
import time

from tfx_flock import jsonable
from tfx_flock.compat import table
from tfx_flock.errors import ConfigError, JobError
from tfx_flock.frameworks.group import Group
from tfx_flock.frameworks.keras import tuning
from tfx_flock.frameworks.placement import Placement
from tfx_flock.frameworks.tensorflow import strategies, workers
from tfx_flock.processes import activity
from tfx_flock.recovery.collective import Collective
from tfx_flock.recovery.fingerprint import Fingerprint
from tfx_flock.recovery.notice import NOTICE
from tfx_flock.runtime.program import Context, Ending, Milestone
from tfx_flock.search import messages
from tfx_flock.search.client import Client, Unreachable
from tfx_flock.search.coordinator import HOLD_SECONDS
from tfx_flock.storage.invocation import SearchPlan
from tfx_flock.tuner import names, outputs, user_tuner
from tfx_flock.tuner.gang_client import GangClient, Retire
from tfx_flock.tuner.trial_loop import TrialLoop
from tfx_flock.tuner.worker_state import WorkerState


def work(
    context: Context[SearchPlan], address: str, name: str, news: messages.Heartbeat, placement: Placement | None
) -> Ending:
    """`news` tells how the worker that this one replaces has died."""
    search = context.plan.settings
    client = Client(address, context.invocation.token, search.startup_timeout, lease=search.lease_timeout)
    strategy = strategies.for_trial(context.patches) if context.has_peers else None
    context.patches.install(table.SIGTERM)
    context.patches.install(table.CHECKPOINTS)
    if placement:
        Group(placement, context.run.say).watch(context.patches)
    gang = GangClient(client, workers.spanned_by(strategy) or Collective())
    own_draws = gang.workers.broadcast(str, secrets.token_hex)
    try:
        user = user_tuner.build(context, context.name == names.worker_name(0) and not strategy, own_draws)
    except user_tuner.SearchesElsewhere:
        if strategy:
            own_call = "tuner_fn calls tuner.search() itself. Remove the call: the Tuner makes it, with fit_kwargs"
            reason = context.patches.problem(table.SEARCH) or own_call
            raise ConfigError(f"Search(workers_per_trial=...) cannot divide this search, as {reason}.") from None
        return Ending.DONE
    if user.is_serial:
        search_alone(context, user)
        return Ending.DONE
    if strategy:
        tuning.build_under(strategy, user.tuner)
    context.reach(Milestone.READY)  # Before any call, as the coordinator may be away for long.
    # The coordinator should know why the last worker here died before it hears of a replacement.
    if news.dead:
        client.call(news)
    if search.trial_timeout and not context.run.place.is_nearby:
        threading.Thread(target=_tell_of_waits, args=(client, name), daemon=True).start()
    _check_data(user.data_fingerprint(context), client)
    loop = TrialLoop(WorkerState(context, search, user, gang, name))
    NOTICE.exit_hooks += [loop.worker.uploads.finish, functools.partial(_leave, loop, client)]
    return take_part(loop, client)


def take_part(loop: TrialLoop, client: Client) -> Ending:
    ending = Ending.DONE
    try:
        loop.run()
    except Retire:
        ending = Ending.RETIRED
    _leave(loop, client)
    return ending


def _check_data(own: Fingerprint, client: Client) -> None:
    if not own.digests:
        return
    with activity.resting():
        coordinators = jsonable.load(Fingerprint, client.call(messages.GetData()).fingerprint)
    if name := own.difference(coordinators):
        raise ConfigError(
            f"tuner_fn returned other data for {name!r} in this worker than in the coordinator, so trials could not be "
            "compared, and one might be validated on rows that it has trained on. The usual cause is a split that "
            "depends on the time, on the order of a set, or on a generator of its own with no seed. Seed it."
        )


def _tell_of_waits(client: Client, worker: str) -> None:
    while True:
        time.sleep(HOLD_SECONDS / 4)
        if activity.seconds_at_rest() > HOLD_SECONDS / 4:
            with contextlib.suppress(Unreachable):
                client.call(messages.Heartbeat([], {}, held_up=[worker]), patience=1)


def _leave(loop: TrialLoop, client: Client) -> None:
    if loop.worker.client.is_leader:
        with contextlib.suppress(Unreachable):
            client.call(messages.Leave(loop.worker.name), patience=1)


def search_alone(context: Context[SearchPlan], user: user_tuner.UserTuner) -> None:
    """Runs or ends a serial search, as the stock executor would."""
    tuner = user.tuner
    tuner.search(**user.fit_kwargs)
    NOTICE.exit_if_interrupted()
    trials = tuner.oracle.get_best_trials(len(tuner.oracle.trials))
    ranked = [trial for trial in trials if trial.status == "COMPLETED" and math.isfinite(trial.score)]
    if not ranked:
        raise JobError(f"No trial completed. {next((trial.message for trial in trials if trial.message), '')}")
    outputs.publish(context, ranked, user.chosen_hyperparameters(), has_journal=False)
