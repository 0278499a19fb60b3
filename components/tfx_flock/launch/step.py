"""One execution of a component."""

from __future__ import annotations

import hashlib
import json
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tfx_flock.errors import ConfigError
from tfx_flock.runtime.program import Artifacts
from tfx_flock.storage.invocation import Kind
from tfx_flock.storage.location import Location
from tfx_flock.storage.run import STATE_FOLDER, State

if TYPE_CHECKING:
    from tfx import types
    from tfx.dsl.components.base.base_executor import BaseExecutor

Properties = Mapping[str, object]


def text_of(properties: Properties, key: str) -> str:
    """Empty if the property is not set."""
    return str(properties.get(key) or "")


def uris(artifacts: Artifacts) -> Iterator[str]:
    return (artifact.uri for group in artifacts.values() for artifact in group)


def recorded(artifact: types.Artifact) -> dict[str, str | float]:
    """Its custom properties that are text or numbers."""
    stored = sorted(artifact.mlmd_artifact.custom_properties.items())
    kinds = ("string_value", "int_value", "double_value")
    return {name: getattr(value, kind) for name, value in stored if (kind := value.WhichOneof("value")) in kinds}


class Costed(Protocol):
    """Anything that gives a job's cost as artifact properties."""

    @property
    def properties(self) -> Mapping[str, float]: ...


@dataclass(frozen=True)
class Step:
    """The inputs, outputs and properties that TFX gives an executor."""

    kind: Kind
    inputs: Artifacts
    outputs: Artifacts
    properties: Properties
    context: BaseExecutor.Context | None

    @property
    def node(self) -> str:
        node = self.context.pipeline_node if self.context else None
        return str(node.node_info.id) if node else self.kind.title()

    @property
    def title(self) -> str:
        pipeline = self.context.pipeline_info if self.context else None
        return f"{pipeline.id}-{self.node}" if pipeline else self.node

    @property
    def execution(self) -> str:
        """The same for an executor that restarts, and different for any other execution."""
        return hashlib.sha256(json.dumps(sorted(uris(self.outputs))).encode()).hexdigest()[:12]

    def text(self, key: str) -> str:
        return text_of(self.properties, key)

    def output(self, key: str) -> Location:
        if len(self.outputs.get(key, ())) != 1:
            raise ConfigError(f"The {self.kind.title()} needs exactly one output artifact called {key!r}.")
        return Location.of(self.outputs[key][0].uri)

    def default_state(self, key: str) -> State:
        """Near the output `key` and outside it, because TFX deletes the outputs of a step that fails."""
        output = self.output(key)
        if output.parent.name != key:
            return State(output.parent / STATE_FOLDER / output.name)
        # A retry within one pipeline run gets a new execution id, and should find the same state.
        run_id = self.context.pipeline_run_id if self.context else None
        return State(output.parent.parent / STATE_FOLDER / re.sub(r"[^\w.-]", "-", run_id or output.name))

    def say(self, line: str) -> None:
        print(f"[{self.node}] {line}", file=sys.stderr, flush=True)

    def record_cost(self, cost: Costed | None) -> None:
        if cost:
            self.record(cost.properties)
            self.say(str(cost))

    def record(self, properties: Mapping[str, str | int | float], only: str | None = None) -> None:
        """Sets custom properties on the outputs, which ML Metadata and the Vertex console show."""
        for artifact in (artifact for key, group in self.outputs.items() if only in (None, key) for artifact in group):
            for name, value in properties.items():
                kind = "string" if isinstance(value, str) else "int" if isinstance(value, int) else "float"
                getattr(artifact, f"set_{kind}_custom_property")(name, value)
