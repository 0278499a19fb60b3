"""Builds a component from the stock one's arguments, with settings as execution properties."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

from tfx import types
from tfx.components.util import udf_utils
from tfx.dsl.components.base import base_component, base_executor
from tfx.orchestration import data_types
from tfx.types import component_spec

from tfx_flock.errors import ConfigError
from tfx_flock.jobs import backends
from tfx_flock.jobs.job import Job
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.settings.base import WEEK, Settings
from tfx_flock.steps import launch
from tfx_flock.steps.examples import CHECK_DATA
from tfx_flock.steps.run import Run
from tfx_flock.storage import Location

_S = TypeVar("_S", bound=Settings)

BACKEND = backends.PROPERTY


def parameters(*names: str) -> dict[str, Any]:
    return {name: component_spec.ExecutionParameter(type=str, optional=True) for name in (BACKEND, CHECK_DATA, *names)}


def encode(argument: str, value: object, kind: type[Settings]) -> Any:
    """A setting as an execution property."""
    if value is None or (isinstance(value, data_types.RuntimeParameter) and value.ptype is str):
        return value
    if not isinstance(value, kind):
        wanted = "Local(), Vertex(...) or Kubernetes(...)" if kind is BackendSettings else f"{kind.__name__}(...)"
        raise ConfigError(f"{argument}={value!r}: it must be {wanted}, or a RuntimeParameter of type str.")
    return value.to_json()


def decode(properties: Mapping[str, Any], key: str, kind: type[_S]) -> _S | None:
    return kind.from_json(properties[key]) if properties.get(key) else None


class Component(base_component.BaseComponent):  # type: ignore[misc]
    def __init__(self, stock: Any, extras: dict[str, Any], check_data: bool, custom_executor_spec: Any = None) -> None:
        """`stock` is the stock component for the same arguments, which has checked and encoded them."""
        outputs = {key: types.Channel(type=channel.type) for key, channel in stock.outputs.items()}
        if not isinstance(check_data, bool):
            raise ConfigError(f"check_data={check_data!r}: it must be True or False.")
        extras = {**extras, CHECK_DATA: None if check_data else "false"}
        extras = {key: value for key, value in extras.items() if value is not None}
        # A spec would check the stock properties again, and refuse some in the form that it gave them itself.
        spec = self.SPEC_CLASS(**stock.inputs, train_args={}, eval_args={}, **outputs, **extras)
        spec.exec_properties.update(stock.exec_properties)
        super().__init__(spec=spec, custom_executor_spec=custom_executor_spec)
        if udf_utils.should_package_user_modules():
            udf_utils.add_user_module_dependency(self, "module_file", "module_path")
        if not self._runtime_parameters():
            self.preview()

    def preview(self, run: str = "gs://STATE/runs/RUN", title: str | None = None) -> dict[str, Any]:
        """The request that the backend would send, without sending it.

        Args:
            run: the run's folder in the state directory. The job's label and command follow from it.
            title: `PIPELINE-NODE`, from which the job's name follows. By default, the node's id.
        """
        if unknown := self._runtime_parameters():
            raise ConfigError(f"There is no request to show until these have values: {', '.join(unknown)}.")
        settings, shape = self._layout(title or self.id)
        return backends.connect(settings).render(launch.job_for(Run(Location.of(run)), shape))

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


class Executor(base_executor.BaseExecutor):  # type: ignore[misc]
    def __init__(self, context: Any = None) -> None:
        super().__init__(context)
        self.context = context


def record(artifacts: launch.Artifacts, properties: Mapping[str, str | int | float]) -> None:
    """Sets custom properties, which ML Metadata and the Vertex console show."""
    for artifact in (artifact for group in artifacts.values() for artifact in group):
        for name, value in properties.items():
            kind = "string" if isinstance(value, str) else "int" if isinstance(value, int) else "float"
            getattr(artifact, f"set_{kind}_custom_property")(name, value)
