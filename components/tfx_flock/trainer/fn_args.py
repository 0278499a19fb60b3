"""The `FnArgs` of a training job's processes."""

from __future__ import annotations

from tfx.components.trainer.fn_args_utils import FnArgs
from tfx.dsl.io import fileio

from tfx_flock.compat import filesystems, trainer_args
from tfx_flock.runtime.program import Context
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.storage.location import Location


def prepare(context: Context[TrainingPlan], is_chief: bool) -> FnArgs:
    """Every worker must save, or the chief's save blocks. All but the chief save into scratch folders."""
    filesystems.load()
    outputs = context.outputs()
    if is_chief:
        # An earlier generation may have died while saving.
        Location.of(outputs["model"][0].uri).clear(keep=context.plan.found_in_model)
    for key in ("model", "model_run"):
        if not is_chief:
            outputs[key][0].uri = str(context.scratch / key)
        if Location.of(outputs[key][0].uri).is_local:
            fileio.makedirs(outputs[key][0].uri)
    return trainer_args.fn_args(context.inputs(), outputs, context.invocation.properties)
