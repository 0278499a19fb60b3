"""The coordinator's process. It trains nothing, and takes no worker's place."""

from __future__ import annotations

import contextlib
import hashlib
import json
import threading
from collections.abc import Iterator

import threadpoolctl

from tfx_flock import jsonable, schedulers
from tfx_flock.jsonable import JsonObject
from tfx_flock.processes import activity
from tfx_flock.report import cost
from tfx_flock.runtime.program import Blamed, Context, Ending, Milestone
from tfx_flock.schedulers import first_points, scoring
from tfx_flock.schedulers.warm_start import WarmStart
from tfx_flock.search import confirming, server
from tfx_flock.search.coordinator import Rules
from tfx_flock.search.events import TrialStatus
from tfx_flock.search.journal import Deposed
from tfx_flock.search.messages import Data, slot_of
from tfx_flock.search.service import Service
from tfx_flock.search.session import RunInfo, Session
from tfx_flock.settings.work import Search
from tfx_flock.storage.invocation import SearchPlan
from tfx_flock.storage.run import Run
from tfx_flock.tuner import names, outputs, user_tuner

_COMMAND_SECONDS = 20


def coordinate(context: Context[SearchPlan], address: str) -> Ending:
    try:
        user = user_tuner.build(context)
        # The scheduler's matrices are small, and the cores belong to the workers.
        threadpoolctl.threadpool_limits(1)
        service = open_search(context, user, context.plan.settings)
        service.data = Data(jsonable.plain(jsonable.dump(user.data_fingerprint(context))))
        context.reach(Milestone.READY)
        with activity.resting(), watching_for_commands(context.run, service):
            server.serve(service, address, context.invocation.token)
    except user_tuner.SearchesElsewhere:
        pass
    except Deposed as error:
        if error.successor != context.run.name:
            raise
        return Ending.RETIRED
    return Ending.DONE


@contextlib.contextmanager
def watching_for_commands(run: Run, service: Service) -> Iterator[None]:
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(1 if run.place.is_nearby else _COMMAND_SECONDS):
            with contextlib.suppress(OSError):
                service.steer(run.within(0).signals())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def open_search(context: Context[SearchPlan], user: user_tuner.UserTuner, search: Search) -> Service:
    plan, oracle = context.plan, user.tuner.oracle
    rules = Rules(
        search,
        oracle.max_retries_per_trial,
        oracle.max_consecutive_failed_trials,
        user.space_may_grow,
        cost.end_of_money(context.run, search.max_cost),
        user.has_own_ranking,
        user.has_closing_work,
        not user.has_own_trials,
    )
    warm_start = WarmStart(plan.warm_points, search.warm_start_trials, rules.space_may_grow, plan.pruned_points)
    keeps_files = not user.is_built_in or bool(search.keep_best and user.has_own_trials)
    scheduler = schedulers.build(oracle, search, warm_start, keeps_files)
    config = hashlib.sha256(str(context.invocation.properties.get("custom_config")).encode()).hexdigest()[:16]
    run_info = RunInfo(context.run.name, plan.parallel_trials, plan.data, config, user.code.digest or None, plan.spans)
    session = Session(context.run.state, scheduler, rules, run_info)
    ledger = session.coordinator.ledger
    for warning in ledger.opened.warnings:
        print(f"WARNING: {warning}")

    def publish(chosen: JsonObject | None) -> None:
        if failure := session.coordinator.failure():
            worker = ledger.last_failure.attempts[-1].worker if ledger.last_failure else None
            raise Blamed(failure, worker and names.leader_of(slot_of(worker), search.workers_per_trial))
        ranked = oracle.get_best_trials(len(oracle.trials))
        completed = [trial for trial in ranked if ledger.trials[trial.trial_id].status is TrialStatus.COMPLETED]
        places = {standing.trial: place for place, standing in enumerate(ledger.standings)}
        completed.sort(key=lambda trial: places.get(trial.trial_id, len(places)))
        if ledger.standings and not chosen:
            chosen = jsonable.plain(completed[0].hyperparameters.get_config())
            chosen["values"] = {**ledger[completed[0].trial_id].values, **confirming.full_budget(ledger)}
        if ledger.unfinished:
            completed.insert(0, scoring.unfinished(oracle, ledger.unfinished))
        if point := first_points.untried(oracle, search, ledger):
            context.run.say(f"WARNING: the search ended before it had tried {json.dumps(point)} of first_points.")
        outputs.publish_extras(context, completed, ledger, session.history())
        outputs.publish(context, completed, chosen, has_journal=True)

    return Service(session, publish, names.slot_name(0, search.workers_per_trial) if user.has_closing_work else None)
