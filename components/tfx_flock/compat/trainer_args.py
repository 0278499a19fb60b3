"""The stock Trainer builds `FnArgs` in a private method. Calling it keeps ours the same on every TFX."""

from typing import Any

from tfx.components.trainer import executor


def fn_args(inputs: dict[str, Any], outputs: dict[str, Any], properties: dict[str, Any]) -> Any:
    return executor.GenericExecutor()._GetFnArgs(inputs, outputs, properties)
