"""Which replicas a training job gets, and where they run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tfx_flock.jobs import backends
from tfx_flock.jobs.job import Job
from tfx_flock.settings.backend import BackendSettings, Local
from tfx_flock.settings.work import Replicas
from tfx_flock.steps import component, launch

REPLICAS = "flock_replicas"


@dataclass(frozen=True)
class Layout:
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


def decide(properties: Mapping[str, Any]) -> Layout:
    replicas = component.decode(properties, REPLICAS, Replicas)
    backend = backends.parse(properties[component.BACKEND]) if properties.get(component.BACKEND) else Local()
    return Layout(backend, replicas or Replicas())
