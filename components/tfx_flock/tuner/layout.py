"""How many workers a search gets, and where they run."""

from __future__ import annotations

import json
import math
import warnings
from dataclasses import dataclass, replace

from tfx_flock.backends import table as backends
from tfx_flock.backends.job import Job
from tfx_flock.errors import ConfigError
from tfx_flock.launch import component, launch
from tfx_flock.launch.step import Properties, text_of
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.settings.work import Search

SEARCH = "flock_search"


@dataclass(frozen=True)
class Layout:
    """A search's backend and workers."""

    backend: BackendSettings
    search: Search
    parallel_trials: int
    per_replica: int

    @property
    def processes(self) -> int:
        return self.parallel_trials * self.search.workers_per_trial

    def shape(self, title: str) -> Job:
        return launch.shape(title, math.ceil(self.processes / self.per_replica))


def decide(properties: Properties) -> Layout:
    search = component.decode(properties, SEARCH, Search) or Search()
    tune_args = json.loads(text_of(properties, "tune_args") or "{}")
    parallel = int(tune_args.get("num_parallel_trials") or tune_args.get("numParallelTrials") or 0)
    backend = component.backend_of(properties, "tuner")
    capacity = backends.connect(backend).capacity()
    given, per_replica, limit = capacity.given_counts, capacity.workers_per_replica, capacity.max_workers
    if search.max_cost and not backend.hourly_price:
        raise ConfigError(f"Search(max_cost={search.max_cost:g}) needs a price. Give the backend an hourly_price.")
    if capacity.has_reduction_server:
        raise ConfigError("A search would leave the Reduction Server idle. Give the Tuner a backend without one.")
    if given.get("ps") or given.get("evaluator"):
        raise ConfigError("A search has no use for the third or fourth of worker_pool_specs. Remove them.")
    replicas = 1 + given.get("worker", 0)
    needed = math.ceil(parallel * search.workers_per_trial / per_replica)
    if parallel and replicas > 1 and replicas != needed:
        warnings.warn(
            f"worker_pool_specs has {replicas} replicas, but num_parallel_trials={parallel} wins: using {needed}.",
            stacklevel=2,
        )
    parallel = parallel or (max(1, replicas * per_replica // search.workers_per_trial) if given else 1)
    processes = parallel * search.workers_per_trial
    if not 0 < processes <= limit:
        raise ConfigError(
            f"num_parallel_trials={parallel} with workers_per_trial={search.workers_per_trial} makes {processes} "
            f"workers. {type(backend).__name__} takes from 1 to {limit}."
        )
    if capacity.is_in_process:
        unused = {"num_parallel_trials": parallel > 1, "workers_per_trial": search.workers_per_trial > 1}
        for name in ("stall_timeout", "checkpoint_interval"):
            unused[name] = getattr(search, name) != getattr(Search, name)
        component.warn_in_process({**unused, "trial_timeout": search.trial_timeout is not None}, backend)
        return Layout(backend, replace(search, workers_per_trial=1, trial_timeout=None), 1, per_replica)
    return Layout(backend, search, parallel, per_replica)
