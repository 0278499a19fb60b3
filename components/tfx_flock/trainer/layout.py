"""Which replicas a training job gets, and where they run."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tfx_flock.backends import table as backends
from tfx_flock.backends.job import Job
from tfx_flock.errors import ConfigError
from tfx_flock.launch import component, launch
from tfx_flock.launch.step import Properties
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.settings.work import Replicas

REPLICAS = "flock_replicas"
_NEED_A_SUPERVISOR = ("checkpoint_interval", "stall_timeout", "processes_per_worker")


@dataclass(frozen=True)
class Layout:
    """A training job's backend and replicas."""

    backend: BackendSettings
    replicas: Replicas
    borrows_evaluator: bool = False
    """The user's own pools have no evaluator, so their last worker takes the part."""
    needs_eval_fn: bool = True

    def shape(self, title: str) -> Job:
        replicas, borrows = self.replicas, self.borrows_evaluator
        return launch.shape(
            title, replicas.workers + borrows, replicas.parameter_servers, replicas.evaluator and not borrows
        )


def decide(properties: Properties) -> Layout:
    replicas = component.decode(properties, REPLICAS, Replicas)
    backend = component.backend_of(properties, "trainer")
    capacity = backends.connect(backend).capacity()
    if capacity.is_in_process:
        replicas = replicas or Replicas()
        unused = {"workers": replicas.workers > 1, "parameter_servers": replicas.parameter_servers > 0}
        unused |= {name: getattr(replicas, name) != getattr(Replicas, name) for name in _NEED_A_SUPERVISOR}
        component.warn_in_process(unused, backend)
        return Layout(backend, replace(replicas, workers=1, parameter_servers=0, processes_per_worker=None))
    given = capacity.given_counts
    workers, servers, evaluators = 1 + given.get("worker", 0), given.get("ps", 0), given.get("evaluator", 0)
    if evaluators > 1:
        raise ConfigError(f"worker_pool_specs[3] has {evaluators} replicas. A job has at most one evaluator.")
    if replicas is None:
        laid_out = Replicas(workers=workers, parameter_servers=servers, evaluator=bool(evaluators))
        return Layout(backend, laid_out, needs_eval_fn=False)
    if workers + servers == 1:
        return Layout(backend, replicas)
    if (replicas.workers, replicas.parameter_servers) not in ((1, 0), (workers, servers)):
        raise ConfigError(
            f"worker_pool_specs has {workers} workers and {servers} parameter servers, but Replicas asks for "
            f"{replicas.workers} and {replicas.parameter_servers}. Give the counts in one place."
        )
    borrows = replicas.evaluator and not evaluators
    laid_out = replace(replicas, workers=workers - borrows, parameter_servers=servers)
    return Layout(backend, laid_out, borrows_evaluator=borrows)
