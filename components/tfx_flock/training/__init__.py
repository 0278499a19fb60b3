"""Optional helpers for a `run_fn`. A module file works without them."""

from tfx_flock.frameworks.tensorflow.records import dataset
from tfx_flock.frameworks.tensorflow.strategies import strategy
from tfx_flock.training.loops import restore_checkpoint, save_checkpoint
from tfx_flock.training.metrics import read_metrics

__all__ = ["dataset", "read_metrics", "restore_checkpoint", "save_checkpoint", "strategy"]
