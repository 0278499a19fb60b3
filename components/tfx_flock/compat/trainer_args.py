"""Builds `FnArgs` with stock TFX's own code, which keeps ours the same on every TFX. The Trainer's is private."""

from collections.abc import Callable, Mapping

from tfx.components.trainer import executor, fn_args_utils
from tfx.types import standard_artifacts

Inputs = Mapping[str, object]


def for_run_fn(inputs: Inputs, outputs: Mapping[str, object], properties: Mapping[str, object]) -> fn_args_utils.FnArgs:
    return _built(inputs, lambda given: executor.GenericExecutor()._GetFnArgs(given, outputs, properties))


def for_tuner_fn(inputs: Inputs, properties: Mapping[str, object], working_dir: str) -> fn_args_utils.FnArgs:
    return _built(inputs, lambda given: fn_args_utils.get_common_fn_args(given, properties, working_dir))


def _built(inputs: Inputs, build: Callable[[Inputs], fn_args_utils.FnArgs]) -> fn_args_utils.FnArgs:
    """Stock code cannot do without examples."""
    if inputs.get("examples"):
        return build(inputs)
    nothing = standard_artifacts.Examples()
    nothing.split_names = '["train", "eval"]'
    nothing.set_string_custom_property("payload_format", "FORMAT_TF_EXAMPLE")  # Or TFX warns that it has none.
    fn_args = build({**inputs, "examples": [nothing]})
    fn_args.train_files, fn_args.eval_files, fn_args.data_accessor = [], [], None
    return fn_args
