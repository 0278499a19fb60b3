"""The Trainer component."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import ClassVar

from tfx.components.trainer import component as stock
from tfx.dsl.components.base import executor_spec
from tfx.orchestration import data_types
from tfx.types import BaseChannel, component_spec, standard_artifacts, standard_component_specs

from tfx_flock.backends.job import Job
from tfx_flock.errors import ConfigError
from tfx_flock.launch import component
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.settings.work import Replicas
from tfx_flock.tracking import listener
from tfx_flock.trainer import layout
from tfx_flock.trainer.executor import FAIL_ON_NAN, TrainerExecutor

_STOCK = standard_component_specs.TrainerSpec
_REPLACED_EXECUTORS = (
    "tfx.components.trainer.executor.GenericExecutor",
    "tfx.extensions.google_cloud_ai_platform.trainer.executor.GenericExecutor",
)


class TrainerSpec(_STOCK):  # type: ignore[misc, valid-type]
    """The stock Trainer's spec, with our settings and inputs."""

    PARAMETERS: ClassVar = {**_STOCK.PARAMETERS, **component.parameters(layout.REPLICAS, FAIL_ON_NAN)}
    INPUTS: ClassVar = {
        **_STOCK.INPUTS,
        "tuner_results": component_spec.ChannelParameter(type=standard_artifacts.TunerResults, optional=True),
    }


class Trainer(component.Component):
    """The stock TFX Trainer, with `run_fn` on as many replicas as you ask for.

    Args:
        *args, **kwargs: the stock Trainer's, with the same meaning.
        backend: where the replicas run. By default `Local()`, unless `custom_config` has the stock Vertex keys.
        replicas: how many of each role. By default, one worker.
        tuner_results: a Tuner's, whose URI `run_fn` gets as `fn_args.tuner_results`, for `load_best_model`.
        listeners: experiment trackers, such as `MLflow()`, that follow the step.
        check_data: whether to check the examples' files before the job starts.
        fail_on_nan: whether a loss or weights that are NaN fail the step. Otherwise it warns, and marks the model.

    `backend` and `replicas` may each be a RuntimeParameter that holds the setting's `to_json()`.
    """

    SPEC_CLASS = TrainerSpec
    EXECUTOR_SPEC = executor_spec.ExecutorClassSpec(TrainerExecutor)

    def __init__(
        self,
        *args: object,
        backend: BackendSettings | data_types.RuntimeParameter | None = None,
        replicas: Replicas | data_types.RuntimeParameter | None = None,
        tuner_results: BaseChannel | None = None,
        listeners: Sequence[listener.Listener] = (),
        check_data: bool = True,
        fail_on_nan: bool = False,
        **kwargs: object,
    ) -> None:
        given = inspect.signature(stock.Trainer).bind(*args, **kwargs).arguments
        custom_executor_spec = given.pop("custom_executor_spec", None)
        if getattr(custom_executor_spec, "class_path", None) in _REPLACED_EXECUTORS:
            custom_executor_spec = None
        elif custom_executor_spec and (backend or replicas or listeners or fail_on_nan or tuner_results is not None):
            raise ConfigError(
                "custom_executor_spec replaces the executor that reads backend, replicas and our other arguments. "
                "Drop one."
            )
        extras = {
            component.BACKEND: component.encode("backend", backend, BackendSettings),
            component.LISTENERS: listener.encode(listeners),
            layout.REPLICAS: component.encode("replicas", replicas, Replicas),
            "tuner_results": tuner_results,
            FAIL_ON_NAN: component.switch("fail_on_nan", fail_on_nan),
        }
        super().__init__(stock.Trainer(**given), extras, check_data, custom_executor_spec)

    def _layout(self, title: str) -> tuple[BackendSettings, Job]:
        decided = layout.decide(self.exec_properties)
        return decided.backend, decided.shape(title)
