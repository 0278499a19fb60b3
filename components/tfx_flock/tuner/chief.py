"""The process that runs the chief oracle. It trains nothing, and takes no worker's place."""

from __future__ import annotations

import hashlib
from pathlib import Path

import keras_tuner
import threadpoolctl

from tfx_flock.errors import ConfigError, JobError
from tfx_flock.oracles.bridge import Bridge, describe_objective
from tfx_flock.search.chief import Rules
from tfx_flock.search.interfaces import Pruner
from tfx_flock.search.journal import Deposed
from tfx_flock.search.server import Server
from tfx_flock.search.session import Session
from tfx_flock.settings.work import Search
from tfx_flock.steps.task import Ending, Task
from tfx_flock.storage import Location
from tfx_flock.tuner import outputs, user_tuner


def lead(task: Task) -> Ending:
    try:
        return _lead(task)
    except Deposed as error:
        if error.successor != task.run.name:
            raise
        return Ending.RETIRED  # This replica was given up for lost, and its replacement has the job now.


def _lead(task: Task) -> Ending:
    plan = task.invocation.plan
    search = Search.from_json(plan["search"])
    user = user_tuner.build(task)
    # The oracle's matrices are small, and the cores belong to the workers.
    threadpoolctl.threadpool_limits(1)
    config = hashlib.sha256(str(task.invocation.properties.get("custom_config")).encode()).hexdigest()[:16]
    about = {"run": task.run.name, "data": plan["data"], "config": config, "workers": plan["parallel_trials"]}
    bridge, session = open_search(user, search, task.run.state, about, plan["warm_points"])
    for warning in session.chief.ledger.opened.get("warnings", ()):
        print(f"WARNING: {warning}")
    artifacts = task.artifacts()[1]
    best, results = (Location.of(artifacts[key][0].uri) for key in ("best_hyperparameters", "tuner_results"))

    def publish() -> None:
        ledger = session.chief.ledger
        if failure := session.chief.failure():
            raise JobError(failure)
        outputs.publish(bridge.best_first(ledger), ledger, best, results)
        task.run.signal("finished")

    Path(task.scratch, "ready").touch()
    Server(session, task.invocation.token).run(task.details["address"], publish)
    return Ending.DONE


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
