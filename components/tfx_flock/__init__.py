"""Drop-in TFX Tuner and Trainer that run on local processes, Vertex AI or Kubernetes.

Importing this package loads nothing heavy: each name is imported when it is first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfx_flock.backends.kubernetes.settings import Kubernetes as Kubernetes
    from tfx_flock.backends.kubernetes.settings import Resources as Resources
    from tfx_flock.backends.local.settings import Local as Local
    from tfx_flock.backends.vertex.settings import Machine as Machine
    from tfx_flock.backends.vertex.settings import ReductionServer as ReductionServer
    from tfx_flock.backends.vertex.settings import Vertex as Vertex
    from tfx_flock.diagnosis.doctor import doctor as doctor
    from tfx_flock.direct.calls import rehearse as rehearse
    from tfx_flock.direct.calls import train as train
    from tfx_flock.direct.calls import tune as tune
    from tfx_flock.direct.result import Result as Result
    from tfx_flock.errors import ConfigError as ConfigError
    from tfx_flock.errors import DataError as DataError
    from tfx_flock.errors import FlockError as FlockError
    from tfx_flock.errors import JobError as JobError
    from tfx_flock.errors import JournalError as JournalError
    from tfx_flock.kubeflow.runner import KubeflowRunner as KubeflowRunner
    from tfx_flock.report.table import load_curves as load_curves
    from tfx_flock.report.table import load_search as load_search
    from tfx_flock.settings.work import Replicas as Replicas
    from tfx_flock.settings.work import Search as Search
    from tfx_flock.tracking.listener import Listener as Listener
    from tfx_flock.tracking.listener import TrackedRun as TrackedRun
    from tfx_flock.tracking.mlflow import MLflow as MLflow
    from tfx_flock.trainer.component import Trainer as Trainer
    from tfx_flock.trainer.executor import TrainerExecutor as TrainerExecutor
    from tfx_flock.tuner.best_models import best_trial_dir as best_trial_dir
    from tfx_flock.tuner.best_models import load_best_model as load_best_model
    from tfx_flock.tuner.component import Tuner as Tuner
    from tfx_flock.tuner.executor import TunerExecutor as TunerExecutor
    from tfx_flock.tuner.progress import report_progress as report_progress

_HOMES = {
    "ConfigError": "errors",
    "DataError": "errors",
    "FlockError": "errors",
    "JobError": "errors",
    "JournalError": "errors",
    "KubeflowRunner": "kubeflow.runner",
    "Kubernetes": "backends.kubernetes.settings",
    "Listener": "tracking.listener",
    "Local": "backends.local.settings",
    "MLflow": "tracking.mlflow",
    "Machine": "backends.vertex.settings",
    "ReductionServer": "backends.vertex.settings",
    "Replicas": "settings.work",
    "Resources": "backends.kubernetes.settings",
    "Result": "direct.result",
    "Search": "settings.work",
    "TrackedRun": "tracking.listener",
    "Trainer": "trainer.component",
    "TrainerExecutor": "trainer.executor",
    "Tuner": "tuner.component",
    "TunerExecutor": "tuner.executor",
    "Vertex": "backends.vertex.settings",
    "best_trial_dir": "tuner.best_models",
    "doctor": "diagnosis.doctor",
    "load_best_model": "tuner.best_models",
    "load_curves": "report.table",
    "load_search": "report.table",
    "rehearse": "direct.calls",
    "report_progress": "tuner.progress",
    "train": "direct.calls",
    "tune": "direct.calls",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:  # Type checkers should still catch a misspelt name.

    def __getattr__(name: str) -> object:
        if name in ("cluster", "testing", "training"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
