"""What a custom training loop can call: checkpoints, notice of pre-emption, and metrics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfx_flock.frameworks import session

MAX_METRICS = 1000


def save_checkpoint(model: object, step: int) -> None:
    """Offers a loop's state for a checkpoint. Every worker must call it at the same step.

    `model` is what `restore_checkpoint` was given, as it is now. Keras's `fit` needs no such call.
    Outside a Trainer this does nothing.
    """
    from tfx_flock.frameworks.loops import kinds

    if kinds.is_tensorflows(model):
        session.current().save_model(model, _whole("save_checkpoint", step))
    else:
        session.current().save_state(model, _whole("save_checkpoint", step))


def restore_checkpoint(model: object) -> Any:
    """After a restart, brings back what `save_checkpoint` last saved. Every worker must call it, before its loop.

    A Keras model, or a PyTorch module or optimizer, is restored in place. The result is then the saved step, or 0.
    For a tree, such as a dict of JAX's arrays or of PyTorch's objects, the result is the pair of the tree and the step.
    """
    from tfx_flock.frameworks.loops import kinds

    if kinds.is_tensorflows(model):
        return session.current().restore_model(model)
    restored, step = session.current().restore_state(model)
    return step if kinds.is_restored_in_place(model) else (restored, step)


def checkpoint_dir() -> str:
    """A local folder for a library's own checkpoints. After a restart, it is as it was at its last commit.

    A `run_fn` has one, and so has each trial. Every worker must call it.
    """
    return session.current().checkpoint_dir()


def commit_checkpoint_dir() -> None:
    """Stores `checkpoint_dir()`, once the library has finished writing a checkpoint. Every worker must call it.

    Each worker's folder then has what the others have written. After a notice, it does not return.
    """
    session.current().commit_checkpoint_dir()


def is_preempted() -> bool:
    """Whether any worker has had notice that its machine will go. Every worker must call it at the same step.

    Save at once if so. Nothing that the code returns afterwards counts, as it is run again.
    """
    return session.current().is_preempted()


def report_metrics(metrics: Mapping[str, float], step: int | None = None) -> None:
    """Records numbers for a Trainer's model artifact. The chief's last value of each name counts.

    Outside a Trainer this does nothing. A trial reports with `tfx_flock.report_progress`.
    """
    if len(metrics) > MAX_METRICS:
        raise ValueError(f"report_metrics got {len(metrics)} metrics. It takes up to {MAX_METRICS}.")
    numbers = {}
    for name, value in metrics.items():
        try:
            numbers[str(name)] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"report_metrics: {name!r} is {value!r:.100}. Each value must be one number.") from None
    session.current().report_metrics(numbers, None if step is None else _whole("report_metrics", step))


def _whole(function: str, step: int) -> int:
    if int(step) != step or step < 0:
        raise ValueError(f"{function}(step={step!r}): the step must be a whole number from 0.")
    return int(step)
