"""The stock Trainer builds `FnArgs` in a private method. Calling it keeps ours the same on every TFX."""

from collections.abc import Mapping

from tfx.components.trainer import executor, fn_args_utils


def fn_args(
    inputs: Mapping[str, object], outputs: Mapping[str, object], properties: Mapping[str, object]
) -> fn_args_utils.FnArgs:
    return executor.GenericExecutor()._GetFnArgs(inputs, outputs, properties)
