"""Builds a component from the stock one's arguments, with settings as execution properties."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

from tfx import types
from tfx.components.util import udf_utils
from tfx.dsl.components.base import base_component, executor_spec
from tfx.orchestration import data_types
from tfx.types import component_spec

from tfx_flock.backends import fallbacks
from tfx_flock.backends import table as backends
from tfx_flock.backends.job import Job
from tfx_flock.errors import ConfigError
from tfx_flock.launch import jobs, preflight
from tfx_flock.launch.examples import CHECK_DATA
from tfx_flock.launch.step import Properties, text_of
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.settings.base import WEEK, Settings
from tfx_flock.storage.invocation import Kind
from tfx_flock.storage.location import Location
from tfx_flock.storage.run import Run

_S = TypeVar("_S", bound=Settings)

BACKEND = "flock_backend"
LISTENERS = "flock_listeners"


def parameters(*names: str) -> dict[str, component_spec.ExecutionParameter]:
    return {
        name: component_spec.ExecutionParameter(type=str, optional=True)
        for name in (BACKEND, CHECK_DATA, LISTENERS, *names)
    }


def encode(argument: str, value: object, kind: type[Settings]) -> object:
    """A setting as an execution property."""
    if value is None or (isinstance(value, data_types.RuntimeParameter) and value.ptype is str):
        return value
    if not isinstance(value, kind):
        kinds = [entry.settings for entry in backends.BACKENDS.values()] if kind is BackendSettings else [kind]
        wanted = ", ".join(f"{each.__name__}(...)" for each in kinds).replace("Local(...)", "Local()")
        raise ConfigError(f"{argument}={value!r}: it must be {wanted}, or a RuntimeParameter of type str.")
    return value.to_json()


def switch(argument: str, value: object, default: bool = False) -> str | None:
    """A flag as an execution property, which is left out where it has its default."""
    if not isinstance(value, bool):
        raise ConfigError(f"{argument}={value!r}: it must be True or False.")
    return None if value == default else str(value).lower()


def decode(properties: Properties, key: str, kind: type[_S]) -> _S | None:
    return kind.from_json(text_of(properties, key)) if properties.get(key) else None


def backend_of(properties: Properties, kind: Kind) -> BackendSettings:
    return backends.choose(text_of(properties, BACKEND), text_of(properties, "custom_config"), kind)


class Component(base_component.BaseComponent):  # type: ignore[misc]
    """The base of our Tuner and Trainer."""

    def __init__(
        self,
        stock: base_component.BaseComponent,
        extras: dict[str, object],
        check_data: bool,
        custom_executor_spec: executor_spec.ExecutorSpec | None = None,
    ) -> None:
        """`stock` is the stock component for the same arguments, which has checked and encoded them."""
        outputs = {key: types.Channel(type=channel.type) for key, channel in stock.outputs.items()}
        extras = {**extras, CHECK_DATA: switch("check_data", check_data, default=True)}
        extras = {key: value for key, value in extras.items() if value is not None}
        # A spec would check the stock properties again, and refuse some in the form that it gave them itself.
        spec = self.SPEC_CLASS(**stock.inputs, train_args={}, eval_args={}, **outputs, **extras)
        spec.exec_properties.update(stock.exec_properties)
        super().__init__(spec=spec, custom_executor_spec=custom_executor_spec)
        if udf_utils.should_package_user_modules():
            udf_utils.add_user_module_dependency(self, "module_file", "module_path")
        if not self._runtime_parameters():
            self.preview()
            capacity = backends.connect(self._layout(self.id)[0]).capacity()
            if not (capacity.is_remote or capacity.is_in_process):
                preflight.leave_gpu_memory_to_workers()

    def preview(self, run: str = "gs://STATE/runs/RUN", title: str | None = None) -> dict[str, Any]:
        """The request that the backend would send, without sending it.

        Args:
            run: the run's folder in the state directory. The job's label and command follow from it.
            title: `PIPELINE-NODE`, from which the job's name follows. By default, the node's id.
        """
        if unknown := self._runtime_parameters():
            raise ConfigError(f"There is no request to show until these have values: {', '.join(unknown)}.")
        settings, shape = self._layout(title or self.id)
        job = jobs.job_for(Run(Location.of(run)), shape, settings)
        fallbacks.check(settings, job)
        return backends.connect(settings).render(job)

    def _layout(self, title: str) -> tuple[BackendSettings, Job]:
        raise NotImplementedError

    def _runtime_parameters(self) -> list[str]:
        deciding = [
            key for key in self.exec_properties if key.startswith("flock_") or key in ("custom_config", "tune_args")
        ]
        return [key for key in deciding if _is_unresolved(self.exec_properties[key])]


def _is_unresolved(value: object) -> bool:
    if isinstance(value, str):
        return re.search(data_types.RUNTIME_PARAMETER_PATTERN, value) is not None
    return value is not None


def warn_in_process(is_set: Mapping[str, bool], backend: BackendSettings) -> None:
    names = [name for name, value in {**is_set, "the backend's timeout": backend.timeout != WEEK}.items() if value]
    if names:
        warnings.warn(f"With Local(in_process=True), these have no effect: {', '.join(names)}.", stacklevel=2)
