"""RuntimeParameters: whole properties, and those that TFX has written into a property's JSON text."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from google.protobuf import message
from tfx.orchestration import data_types_utils
from tfx.orchestration.portable import runtime_parameter_utils
from tfx.proto.orchestration import pipeline_pb2

from tfx_flock.errors import ConfigError
from tfx_flock.jsonable import Json, JsonObject

Value = str | int | float

RUN_ID, ROOT = "pipeline-run-id", "pipeline-root"
_MARK = '{"__class__": "RuntimeParameter"'
_BY_NAME: dict[str, type[Value]] = {"int": int, "float": float, "str": str}
_BY_NUMBER: dict[int, type[Value]] = {
    pipeline_pb2.RuntimeParameter.INT: int,
    pipeline_pb2.RuntimeParameter.DOUBLE: float,
    pipeline_pb2.RuntimeParameter.STRING: str,
}


@dataclass(frozen=True)
class Parameter:
    """One parameter of a compiled pipeline."""

    name: str
    kind: type[Value]
    default: Value | None


def used_by(node: pipeline_pb2.PipelineNode) -> list[Parameter]:
    """Those that a run gives values to."""
    found = [
        Parameter(
            each.name,
            _BY_NUMBER[each.type],
            data_types_utils.get_metadata_value(each.default_value) if each.HasField("default_value") else None,
        )
        for each in _declared_in(node)
    ]

    def note(parameter: Parameter) -> Value:
        found.append(parameter)
        return ""

    for value in node.parameters.parameters.values():
        _fill_text(value.field_value.string_value, note)
    return [parameter for parameter in dict.fromkeys(found) if parameter.name not in (RUN_ID, ROOT)]


def substitute(pipeline: pipeline_pb2.Pipeline, given: Mapping[str, Value]) -> None:
    node = pipeline.nodes[0].pipeline_node
    values = dict(given)
    for parameter in used_by(node):
        value = given.get(parameter.name, parameter.default)
        if value is None:
            raise ConfigError(f"The run gives no value for the parameter {parameter.name!r}, which has no default.")
        if parameter.kind is int and isinstance(value, float) and not value.is_integer():
            raise ConfigError(f"The parameter {parameter.name!r} is {value}. It must be a whole number.")
        values[parameter.name] = parameter.kind(value)  # The server keeps every number as a double.
    for property_value in node.parameters.parameters.values():
        if text := property_value.field_value.string_value:
            property_value.field_value.string_value = _fill_text(text, lambda each: values[each.name])
    runtime_parameter_utils.substitute_runtime_parameter(pipeline, values)


def _declared_in(part: object) -> Iterator[pipeline_pb2.RuntimeParameter]:
    if isinstance(part, pipeline_pb2.RuntimeParameter):
        yield part
    elif isinstance(part, message.Message):
        for field, value in part.ListFields():
            if field.message_type:
                is_one, is_map = isinstance(value, message.Message), field.message_type.GetOptions().map_entry
                for child in [value] if is_one else value.values() if is_map else value:
                    yield from _declared_in(child)


def _fill_text(text: str, value_of: Callable[[Parameter], Value]) -> str:
    if "RuntimeParameter" not in text:
        return text
    try:
        parsed = json.loads(text)
    except ValueError:  # Such as f"{parameter}/data".
        before, mark, after = text.partition(_MARK)
        if not mark:
            return text
        parsed, end = json.JSONDecoder().raw_decode(mark + after)
        return f"{before}{_fill(parsed, value_of)}{_fill_text((mark + after)[end:], value_of)}"
    filled = _fill(parsed, value_of)
    if filled == parsed:
        return text
    return str(filled) if _is_parameter(parsed) else json.dumps(filled, sort_keys=True)


def _fill(value: Json, value_of: Callable[[Parameter], Value]) -> Json:
    if isinstance(value, dict):
        if _is_parameter(value):
            return value_of(_parameter(value))
        return {key: _fill(each, value_of) for key, each in value.items()}
    if isinstance(value, list):
        return [_fill(each, value_of) for each in value]
    return _fill_text(value, value_of) if isinstance(value, str) else value


def _is_parameter(value: Json) -> bool:
    return isinstance(value, dict) and value.get("__class__") == "RuntimeParameter"


def _parameter(fields: JsonObject) -> Parameter:
    kind, default = fields.get("ptype"), fields.get("default")
    if not isinstance(kind, dict):
        raise ConfigError(f"RuntimeParameter({fields['name']!r}) has no ptype. Give int, float or str.")
    plain = default if isinstance(default, str | int | float) else None
    return Parameter(str(fields["name"]), _BY_NAME[str(kind["__class__"])], plain)
