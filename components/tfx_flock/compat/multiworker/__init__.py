"""Makes several workers under MultiWorkerMirroredStrategy give the result of one process.

| File | Job |
|---|---|
| `joining` | Lets the strategy be made after the first op |
| `batches`, `wire` | The chief reads each batch, and every replica takes its rows of it |
| `nccl` | Uses NCCL where the supervisor has found that it can be |
| `steps` | Runs `train_step` and `test_step` for both Kerases |
| `share` | The arithmetic by which replicas' numbers become the whole batch's |
| `hooks`, `metrics` | Where Keras and TensorFlow are made to use that arithmetic |
| `check` | Finds out how hand-written reductions combine, and refuses a step that mixes rows |

Other strategies keep upstream's behaviour. docs/training.md has the rules as a user sees them.
"""

from __future__ import annotations

import functools


@functools.cache
def install() -> None:
    from tfx_flock.compat.multiworker import batches, hooks, metrics, nccl, steps

    batches.install()
    hooks.install()
    metrics.install()
    nccl.install()
    steps.install()
