"""Makes several workers under MultiWorkerMirroredStrategy give the result of one process.

| File | Job |
|---|---|
| `patch_sets` | Lists every change to Keras and TensorFlow that the files below need |
| `joining` | Lets the strategy be made after the first op |
| `planning`, `divisions` | Chooses how workers divide the reading of a dataset, and does it |
| `batches`, `rows` | Gives each replica its rows, once the workers' are known to belong together |
| `agreement` | Compares the workers' weights, tables and answers before the first step |
| `models` | Gives a model of either Keras the step below, or refuses it |
| `distributed_step` | Runs `train_step` or `test_step` on all replicas |
| `replica_step` | The arithmetic by which replicas' numbers become the whole batch's |
| `losses`, `metrics` | Keras's and TensorFlow's functions, made to use that arithmetic |
| `probing` | Finds out how hand-written reductions combine, and refuses a step that mixes rows |
| `updates`, `rehearsal` | Compares the gradients and logs of a step of the user's with one process's |
| `throughput` | Measures examples a second, and the wait for input |

Other strategies keep upstream's behaviour. docs/training.md has the rules as a user sees them.
"""

from __future__ import annotations

import os

from tfx_flock.compat import table
from tfx_flock.errors import ConfigError

EXACT_VARIABLE = "TFX_FLOCK_EXACT"
NO_PARAMETER_SERVERS = (
    "`fit` does not run under ParameterServerStrategy. Use tf_keras or a custom loop, or drop the servers"
)


def must_be_exact() -> bool:
    return os.environ.get(EXACT_VARIABLE, "").strip().lower() not in ("0", "false", "no", "off")


def install(patches: table.Patches) -> None:
    """Raises ConfigError if it cannot, unless the user has switched it off."""
    import keras

    if patches.install(table.DATA_PARALLEL):
        if keras.backend.backend() == "tensorflow":
            patches.install(table.DATA_PARALLEL_KERAS)
    elif not patches.is_switched_off(table.DATA_PARALLEL):
        raise ConfigError(
            f"Several workers cannot give one process's result, as {patches.problem(table.DATA_PARALLEL)}. "
            "Install a tested version, or use one worker."
        )
