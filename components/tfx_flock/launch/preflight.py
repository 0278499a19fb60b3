"""Troubles of the replicas that the step's own process can see coming."""

from __future__ import annotations

import ast
import contextlib
import io
import os
import warnings
import zipfile

from tfx_flock.backends import table as backends
from tfx_flock.compat import table
from tfx_flock.errors import ConfigError
from tfx_flock.frameworks.tensorflow import data_parallel, imports, runtime
from tfx_flock.launch.step import Step
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.storage.location import Location

IMAGE_VARIABLE = "TFX_FLOCK_IMAGE"
"""The image that this process runs in, where a runner has said."""
_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
_STRATEGIES = {"MultiWorkerMirroredStrategy", "ParameterServerStrategy", "strategy"}


def leave_gpu_memory_to_workers() -> None:
    """TensorFlow takes nearly all of it at its first op, and Transform runs one in the pipeline's process."""
    if _GROWTH in os.environ:
        return
    if runtime.holds_gpu_memory():
        warnings.warn(
            "This process has already taken the GPUs' memory, so Local() workers will find little. "
            f"Set {_GROWTH}=true before TensorFlow runs its first op, or use Local(in_process=True).",
            stacklevel=2,
        )
    else:
        os.environ[_GROWTH] = "true"


def check_keras(step: Step, settings: BackendSettings, has_parameter_servers: bool = False) -> None:
    """For a step that trains on several workers. What this cannot know, the replicas refuse before training."""
    problem = table.DATA_PARALLEL_KERAS.incompatibility(table.accepts_untested({**os.environ, **settings.env}))
    problem = data_parallel.NO_PARAMETER_SERVERS if has_parameter_servers else problem
    if not (problem and _fits_keras_3_together(step)):
        return
    capacity = backends.connect(settings).capacity()
    is_same_keras = not capacity.is_remote or (capacity.image and capacity.image == os.environ.get(IMAGE_VARIABLE))
    if is_same_keras:
        raise ConfigError(f"Keras 3 cannot give the right result here: {problem}.")
    step.say(f"WARNING: if the job's image has this process's Keras, it will fail: {problem}.")


def _fits_keras_3_together(step: Step) -> bool:
    """Only where the module's own text leaves no doubt."""
    with contextlib.suppress(OSError, KeyError, SyntaxError, ValueError, zipfile.BadZipFile):
        text = _source(step)
        nodes = list(ast.walk(ast.parse(text)))
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        imports_keras = any(
            isinstance(node, ast.Import) and "keras" in (alias.name for alias in node.names) for node in nodes
        )
        is_keras_3 = imports_keras or ("keras" in used and imports.keras_of_tensorflow() == "keras")
        fits = step.kind == "tuner" or bool({"fit", "compile"} <= used and used & _STRATEGIES)
        has_other_ways = any(word in text for word in (b"tf_keras", b"LEGACY_KERAS", b"GradientTape"))
        return is_keras_3 and fits and not has_other_ways
    return False


def _source(step: Step) -> bytes:
    module, _, wheel = step.text("module_path").partition("@")
    if wheel:
        return zipfile.ZipFile(io.BytesIO(Location.of(wheel).read())).read(f"{module}.py")
    return Location.of(step.text("module_file")).read() if step.text("module_file") else b""
