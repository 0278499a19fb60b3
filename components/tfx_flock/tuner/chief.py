"""The process that runs the chief oracle. It trains nothing, and takes no worker's place."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras_tuner
import threadpoolctl

from tfx_flock.errors import ConfigError
from tfx_flock.oracles.bridge import Bridge, describe_objective
from tfx_flock.search.chief import Rules
from tfx_flock.search.interfaces import Pruner
from tfx_flock.search.journal import Deposed
from tfx_flock.search.server import Server
from tfx_flock.search.session import Session
from tfx_flock.settings.work import Search
from tfx_flock.steps.task import Blamed, Ending, Task
from tfx_flock.storage import Location
from tfx_flock.tuner import layout, outputs, user_tuner


def lead(task: Task) -> Ending:
    try:
        with user_tuner.keras_tuner_mended():
            user = user_tuner.build(task)
            # The oracle's matrices are small, and the cores belong to the workers.
            threadpoolctl.threadpool_limits(1)
            server, publish = prepare(task, user, Search.from_json(task.invocation.plan["search"]))
            Path(task.scratch, "ready").touch()
            server.run(task.details["address"], publish)
    except user_tuner.SearchesElsewhere:
        pass
    except Deposed as error:
        if error.successor != task.run.name:
            raise
        return Ending.RETIRED  # This replica was given up for lost, and its replacement has the job now.
    return Ending.DONE


def prepare(
    task: Task, user: user_tuner.UserTuner, search: Search
) -> tuple[Server, Callable[[dict[str, Any] | None], None]]:
    """Opens the journal, and returns the server with what it is to do once the search has ended."""
    plan = task.invocation.plan
    config = hashlib.sha256(str(task.invocation.properties.get("custom_config")).encode()).hexdigest()[:16]
    about = {"run": task.run.name, "data": plan["data"], "config": config, "workers": plan["parallel_trials"]}
    bridge, session = open_search(user, search, task.run.state, about, plan["warm_points"])
    for warning in session.chief.ledger.opened.get("warnings", ()):
        print(f"WARNING: {warning}")

    def publish(best: dict[str, Any] | None) -> None:
        ledger = session.chief.ledger
        if failure := session.chief.failure():
            worker = ledger.last_failure.attempts[-1].worker if ledger.last_failure else None
            raise Blamed(failure, worker and layout.leader_of(worker.partition("/")[0], search.workers_per_trial))
        outputs.publish(task, bridge.best_first(ledger), best, ledger)

    closer = layout.slot_name(0, search.workers_per_trial) if user.has_closing_work else None
    return Server(session, task.invocation.token, closer), publish


def open_search(
    user: user_tuner.UserTuner,
    search: Search,
    state: Location,
    about: dict[str, object],
    warm_points: list[dict[str, object]],
) -> tuple[Bridge, Session]:
    oracle = user.tuner.oracle
    rules = Rules(search, oracle.max_retries_per_trial, oracle.max_consecutive_failed_trials, user.space_may_grow)
    pruner = _pruner(search, oracle)
    bridge = Bridge(
        oracle, search.sampler, warm_points, search.warm_start_trials, not user.is_built_in, rules.space_may_grow
    )
    return bridge, Session(state, bridge, rules, about, pruner)


def _pruner(search: Search, oracle: keras_tuner.Oracle) -> Pruner | None:
    if search.pruner is None:
        return None
    if isinstance(oracle, keras_tuner.oracles.HyperbandOracle):
        raise ConfigError(
            f"Search(pruner={search.pruner!r}) cannot be used with Hyperband, which stops trials by rules of "
            "its own. Drop the pruner, or use keras_tuner.RandomSearch in tuner_fn."
        )
    if len(describe_objective(oracle.objective)["parts"]) > 1:
        raise ConfigError(f"Search(pruner={search.pruner!r}) needs a single objective. Drop the pruner, or keep one.")
    from tfx_flock.oracles.optuna_pruner import OptunaPruner

    return OptunaPruner(search.pruner, oracle.objective.direction)
