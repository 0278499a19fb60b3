"""The `FnArgs` of a training job's processes."""

from __future__ import annotations

import shutil

from tfx.components.trainer.fn_args_utils import FnArgs
from tfx.dsl.io import fileio

from tfx_flock.compat import filesystems, trainer_args
from tfx_flock.runtime.program import Context
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.storage.location import Location
from tfx_flock.trainer.mirror import Mirror


def prepare(context: Context[TrainingPlan], is_chief: bool, generation: int = 0) -> tuple[FnArgs, dict[str, Mirror]]:
    """Also gives, for each output that the chief writes to its own disk, the way to its real place.

    Every worker must save, or the chief's save blocks. All but the chief save into scratch folders.
    """
    filesystems.load()
    outputs, staged = context.outputs(), {}
    if is_chief:
        # An earlier generation may have died while saving.
        Location.of(outputs["model"][0].uri).clear(keep=context.plan.found_in_model)
    for key in ("model", "model_run"):
        artifact = outputs[key][0]
        if not is_chief:
            artifact.uri = str(context.scratch / key)
        elif context.staged and artifact.uri in context.plan.staged_outputs:
            folder, used_in = context.staged / key, context.staged / f"{key}.generation"
            # Only the last generation's files are newer than their copies.
            if key == "model" or not used_in.exists() or used_in.read_text() != str(generation - 1):
                shutil.rmtree(folder, ignore_errors=True)
            used_in.write_text(str(generation))
            staged[key], artifact.uri = Mirror(str(folder), artifact.uri), str(folder)
            staged[key].take_over()
        if Location.of(artifact.uri).is_local:
            fileio.makedirs(artifact.uri)
    inputs = context.inputs()
    arguments = trainer_args.for_run_fn(inputs, outputs, context.invocation.properties)
    arguments.tuner_results = next((artifact.uri for artifact in inputs.get("tuner_results", ())), None)
    return arguments, staged
