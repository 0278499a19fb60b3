"""The Tuner component."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from tfx.components.tuner import component as stock
from tfx.dsl.components.base import executor_spec
from tfx.orchestration import data_types
from tfx.types import BaseChannel, component_spec, standard_artifacts, standard_component_specs

from tfx_flock.backends.job import Job
from tfx_flock.launch import component
from tfx_flock.report import notebook
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.settings.work import Search
from tfx_flock.tracking import listener
from tfx_flock.tuner import layout
from tfx_flock.tuner.executor import REHEARSE, TunerExecutor

_STOCK = standard_component_specs.TunerSpec


class TunerSpec(_STOCK):  # type: ignore[misc, valid-type]
    """The stock Tuner's spec, with our settings and inputs."""

    PARAMETERS: ClassVar = {**_STOCK.PARAMETERS, **component.parameters(layout.SEARCH, REHEARSE)}
    INPUTS: ClassVar = {
        **_STOCK.INPUTS,
        "warm_start": component_spec.ChannelParameter(type=standard_artifacts.TunerResults, optional=True),
    }


class Tuner(component.Component):
    """The stock TFX Tuner, with trials that run in parallel and a search that survives failures.

    Args:
        *args, **kwargs: the stock Tuner's, with the same meaning.
        backend: where the workers run. By default `Local()`, unless `custom_config` has the stock Vertex keys.
        search: budgets, resuming, sampler and pruner.
        warm_start: an earlier `tuner_results`, whose best points are tried first.
        listeners: experiment trackers, such as `MLflow()`, that follow the step.
        rehearse: whether to run `tuner_fn`, and the `run_fn` beside it, for a few batches before the job starts.
        check_data: whether to check the examples' files before the job starts.

    `backend` and `search` may each be a RuntimeParameter that holds the setting's `to_json()`.
    """

    SPEC_CLASS = TunerSpec
    EXECUTOR_SPEC = executor_spec.ExecutorClassSpec(TunerExecutor)

    def __init__(
        self,
        *args: object,
        backend: BackendSettings | data_types.RuntimeParameter | None = None,
        search: Search | data_types.RuntimeParameter | None = None,
        warm_start: BaseChannel | None = None,
        listeners: Sequence[listener.Listener] = (),
        rehearse: bool = False,
        check_data: bool = True,
        **kwargs: object,
    ) -> None:
        extras = {
            component.BACKEND: component.encode("backend", backend, BackendSettings),
            component.LISTENERS: listener.encode(listeners),
            layout.SEARCH: component.encode("search", search, Search),
            "warm_start": warm_start,
            REHEARSE: component.switch("rehearse", rehearse),
        }
        notebook.register()
        super().__init__(stock.Tuner(*args, **kwargs), extras, check_data)

    def _layout(self, title: str) -> tuple[BackendSettings, Job]:
        decided = layout.decide(self.exec_properties)
        return decided.backend, decided.shape(title)
