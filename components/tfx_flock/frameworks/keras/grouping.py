"""Whether a `fit` in a group of workers trains one model."""

from __future__ import annotations

import keras

from tfx_flock.errors import ConfigError
from tfx_flock.frameworks.group import Group
from tfx_flock.frameworks.keras import backends
from tfx_flock.frameworks.keras.fits import Model
from tfx_flock.frameworks.tensorflow import workers
from tfx_flock.recovery import call_site

_WAYS = {
    "tensorflow": "TensorFlow uses all of a worker's GPUs from one process, so drop processes_per_worker",
    "torch": "Keras has no distribution for PyTorch. Use one worker, or write a loop with DistributedDataParallel",
    "jax": (
        "Before you build it, call jax.distributed.initialize() and "
        "keras.distribution.set_distribution(keras.distribution.DataParallel()), or use one worker"
    ),
}


def check(model: Model, group: Group) -> bool:
    """Refuses or warns if it does not. Returns whether its checkpoints can be saved."""
    backend, site = backends.of(model), call_site.here()
    if backend == "tensorflow" and not group.placement.shares_workers:
        if workers.of(model).size == 1:
            group.warn(
                f"the fit at {site} is under no multi-worker strategy, so each worker that runs it trains a SEPARATE "
                "MODEL. Build it inside `with tfx_flock.training.strategy().scope():`."
            )
        return True
    if backend == "jax" and _spans_processes(model, group.placement.size):
        if group.placement.rank == 0:
            group.say(f"WARNING: the fit at {site} saves no checkpoint, so a restart repeats it: JAX distributes it.")
        return False
    raise ConfigError(f"The fit at {site} would train a separate model in each process. {_WAYS[backend]}.")


def _spans_processes(model: Model, size: int) -> bool:
    if (distribution := keras.distribution.distribution()) is None:
        return False
    in_mesh = set(distribution.device_mesh.backend_mesh.devices.flat)
    is_on_mesh = all(weight.value.sharding.device_set == in_mesh for weight in model.weights)
    return is_on_mesh and len({device.process_index for device in in_mesh}) == size
