"""The callback for Hugging Face's `transformers.Trainer`. Importing this file imports that library."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping, Sized

import torch
import transformers
from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint, has_length

from tfx_flock.frameworks import session
from tfx_flock.frameworks.keras.fits import numbers
from tfx_flock.frameworks.transformers.best_model import is_kept
from tfx_flock.recovery.notice import NOTICE

_LAST_PRIORITY = 9731
"""PyTorch cannot order two of its loaders that have the same number."""
_OF_THIS_PROCESS = re.compile(r".*(runtime|per_second)|total_flos|train_loss")
"""They depend on where a run was restarted, and say nothing of its model."""


class TransformersCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Reports a `transformers.Trainer`'s progress and metrics, saves on notice, and commits each checkpoint.

    Give the Trainer an `output_dir` in `training.checkpoint_dir()`. In a trial, each evaluation goes to the pruner.
    """

    def __init__(self) -> None:
        self._is_training = False

    def on_init_end(self, args: TrainingArguments, *_: object, **__: object) -> None:
        if is_kept(args):  # Or a restart would reset the patience of early stopping.
            args.restore_callback_states_from_checkpoint = True
            _accept_numbered_cpus()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, train_dataloader: Sized, **__: object
    ) -> None:
        self._is_training = True
        if warning := _warning(args, state, train_dataloader):
            session.current().say(f"WARNING: {warning}")
        if is_kept(args) and state.best_model_checkpoint:  # The folder has another path in each process.
            state.best_model_checkpoint = os.path.join(args.output_dir, os.path.basename(state.best_model_checkpoint))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        # A checkpoint at an epoch's last step would lose that epoch's evaluation.
        if session.current().is_preempted() and not float(state.epoch).is_integer():
            control.should_save = True

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if session.current().is_preempted():
            control.should_save = True

    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: object, logs: Mapping[str, object], **__: object
    ) -> None:
        kept = {name: value for name, value in numbers(logs).items() if not _OF_THIS_PROCESS.fullmatch(name)}
        session.current().report_metrics(kept, state.global_step, state.max_steps)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, *_: object, metrics: Mapping[str, object], **__: object
    ) -> None:
        if self._is_training:
            evaluated = {each["step"] for each in state.log_history if not metrics.keys().isdisjoint(_scores(each))}
            session.current().report_scores(len(evaluated), numbers(_scores(metrics)))

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if is_kept(args):
            # The Trainer would go on from a checkpoint at which it had stopped, unless its epochs have run out.
            has_run_out = state.global_step >= state.max_steps and float(state.epoch).is_integer()
            is_resumable = not args.save_only_model and (has_run_out or not control.should_training_stop)
            session.current().commit_checkpoint_dir(is_resumable)
            # A worker that saves nothing itself has only now got the best checkpoint.
            if os.path.isdir(
                best := os.path.join(args.output_dir, f"checkpoint-{vars(state).get('best_global_step')}")
            ):
                state.best_model_checkpoint = best
        elif session.current().is_preempted():
            NOTICE.exit()

    def on_train_end(self, *_: object, **__: object) -> None:
        self._is_training = False


def _warning(args: TrainingArguments, state: TrainerState, batches: Sized) -> str | None:
    if not is_kept(args):
        return "output_dir is not in training.checkpoint_dir(), so its checkpoints may go with the machine."
    if args.save_only_model:
        return "with save_only_model, a restart repeats all of the training, as the optimizer could not be restored."
    if not state.global_step and os.path.isdir(args.output_dir) and get_last_checkpoint(args.output_dir):
        return "training starts again. Give train() resume_from_checkpoint=get_last_checkpoint(output_dir)."
    if state.global_step and has_length(batches) and len(batches) % args.gradient_accumulation_steps:
        return (
            "transformers may resume a few batches away from its place in the data, as an epoch's "
            f"{len(batches)} batches are no multiple of gradient_accumulation_steps."
        )
    return None


@functools.cache
def _accept_numbered_cpus() -> None:
    """Several workers on CPUs load their optimizer onto `cpu:0`, which `torch.load` would refuse."""
    torch.serialization.register_package(
        _LAST_PRIORITY, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None
    )


def _scores(logs: Mapping[str, object]) -> dict[str, object]:
    return {
        name: each for name, each in logs.items() if name.startswith("eval_") and not _OF_THIS_PROCESS.fullmatch(name)
    }
