"""Components of a user's own, which say what they were given."""

import copy
import json
import os
from pathlib import Path
from typing import List  # noqa: UP035 (TFX reads only these spellings)

from tfx import v1 as tfx
from tfx.dsl.components.base import base_component, base_executor, executor_spec
from tfx.types import Channel, artifact
from tfx.types.component_spec import ChannelParameter, ComponentSpec, ExecutionParameter

component, Parameter = tfx.dsl.components.component, tfx.dsl.components.Parameter
Input, Output = tfx.dsl.components.InputArtifact, tfx.dsl.components.OutputArtifact


class Ledger(tfx.dsl.Artifact):
    TYPE_NAME = "my ledger"
    PROPERTIES = {"rows": artifact.Property(type=artifact.PropertyType.INT)}  # noqa: RUF012


@component
def Write(
    ledger: Output[Ledger],
    nothing: Output[Ledger],
    rows: Parameter[int],
    text: Parameter[str],
    flags: Parameter[List[bool]],  # noqa: UP006
    fails_once_by: Parameter[str] = "",
) -> tfx.dsl.components.OutputDict(share=float, name=str):
    with open(os.path.join(ledger.uri, "entries.json"), "w") as file:
        json.dump([rows, text, flags], file)
    if fails_once_by and not os.path.exists(fails_once_by):
        os.mkdir(fails_once_by)
        open(os.path.join(ledger.uri, "half-written"), "w").close()
        raise ConnectionError("the first try fails")
    ledger.rows = rows
    ledger.set_int_custom_property("large", 2**62 + 1)
    ledger.set_float_custom_property("whole", 2.0)
    ledger.set_string_custom_property("text", text)
    ledger.set_json_value_custom_property("nested", {"a": [1.5, None]})
    return {"share": rows / 8, "name": f"{rows} rows"}


class _ReadSpec(ComponentSpec):
    PARAMETERS = {key: ExecutionParameter(type=str, optional=True) for key in ("notes", "title", "custom_config")}  # noqa: RUF012
    INPUTS = {"ledgers": ChannelParameter(type=Ledger)}  # noqa: RUF012
    OUTPUTS = {"copy": ChannelParameter(type=Ledger)}  # noqa: RUF012


class ReadExecutor(base_executor.BaseExecutor):
    def Do(self, inputs, outputs, properties):
        seen = [
            {
                "type": type(each).__name__,
                "files": {name: Path(each.uri, name).read_text() for name in os.listdir(each.uri)},
                "rows": each.rows,
                **{name: repr(each.get_custom_property(name)) for name in ("large", "whole", "text", "nested")},
            }
            for each in inputs["ledgers"]
        ]
        notes = Path(properties.pop("notes"), f"{self._context.pipeline_node.node_info.id}.json")
        notes.write_text(json.dumps({"ledgers": sorted(seen, key=str), **properties}))
        if properties.get("title") == "in two parts":
            outputs["copy"] = [copy.deepcopy(outputs["copy"][0]) for _ in range(2)]
            for number, part in enumerate(outputs["copy"]):
                part.uri, part.rows = f"{part.uri}/{number}", number + 1
                os.mkdir(part.uri)
                Path(part.uri, "part").write_text(str(number))


class Read(base_component.BaseComponent):
    SPEC_CLASS = _ReadSpec
    EXECUTOR_SPEC = executor_spec.ExecutorClassSpec(ReadExecutor)

    def __init__(self, **arguments):
        super().__init__(_ReadSpec(copy=Channel(type=Ledger), **arguments))
