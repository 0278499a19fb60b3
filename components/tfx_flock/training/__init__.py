"""Optional helpers for a `run_fn` or a trial. A module file works without them."""

from typing import TYPE_CHECKING

from tfx_flock.frameworks.tensorflow.records import dataset
from tfx_flock.frameworks.tensorflow.strategies import strategy
from tfx_flock.training.loops import (
    checkpoint_dir,
    commit_checkpoint_dir,
    is_preempted,
    report_metrics,
    restore_checkpoint,
    save_checkpoint,
)
from tfx_flock.training.metrics import read_metrics

# TransformersCallback is left out, so that `import *` needs no transformers.
__all__ = [
    "checkpoint_dir",
    "commit_checkpoint_dir",
    "dataset",
    "is_preempted",
    "read_metrics",
    "report_metrics",
    "restore_checkpoint",
    "save_checkpoint",
    "strategy",
]

if TYPE_CHECKING:
    from tfx_flock.frameworks.transformers.callback import TransformersCallback as TransformersCallback
else:

    def __getattr__(name: str) -> object:
        if name != "TransformersCallback":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tfx_flock.frameworks.transformers import callback

        return callback.TransformersCallback
