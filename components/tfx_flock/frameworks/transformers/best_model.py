"""Lets `load_best_model_at_end` work where each worker has a folder of its own.

Every worker must find the best checkpoint in its `output_dir`, or the workers end with different models, or hang.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tfx_flock.compat.patching import Patch, on_import, wrapping
from tfx_flock.compat.table import Patches
from tfx_flock.frameworks import session

if TYPE_CHECKING:
    from transformers import TrainingArguments


def install(_patches: Patches, _group: object) -> Patch:
    return on_import(
        "transformers.training_args", lambda module: wrapping(module.TrainingArguments, "should_save", _should_save)
    )


def is_kept(args: TrainingArguments) -> bool:
    """Whether its `output_dir` is in `checkpoint_dir()`, where each commit gives all workers all files."""
    folder = session.current().folder
    return folder is not None and Path(args.output_dir).resolve().is_relative_to(folder)


def _should_save(original: Callable[[TrainingArguments], bool], args: TrainingArguments) -> bool:
    if original(args):
        return True
    if not args.load_best_model_at_end or args.fsdp or args.deepspeed:
        return False
    is_private = Path(args.output_dir).resolve().is_relative_to(Path(tempfile.gettempdir()).resolve())
    return is_private and not is_kept(args)
