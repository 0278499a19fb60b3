"""Notices whether PyTorch's workers train one model. It changes nothing that they compute."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING

from tfx_flock.compat.patching import Patch, on_import, wrapping
from tfx_flock.compat.table import TORCH, Patches
from tfx_flock.frameworks.group import Group
from tfx_flock.recovery import fingerprint

if TYPE_CHECKING:
    import torch

_COMPARED_TENSORS, _COMPARED_NUMBERS = 8, 2**16
_SETTLING_SECONDS = 0.1


def install(patches: Patches, group: Group) -> Patch:
    return on_import("torch", lambda library: _watching(library, patches, group))


@contextlib.contextmanager
def _watching(library: ModuleType, patches: Patches, group: Group) -> Iterator[None]:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    distributed, has_compared = library.distributed, False

    def init_process_group(original: Callable[..., None], *args: object, **kwargs: object) -> None:
        original(*args, **kwargs)
        notice_group()

    def destroy_process_group(original: Callable[..., None], *args: object, **kwargs: object) -> None:
        notice_group()
        # Gloo deadlocks if a group is freed while its threads still wait for the GIL to free its last message.
        time.sleep(_SETTLING_SECONDS)
        original(*args, **kwargs)

    def notice_group() -> None:
        """`init_device_mesh` makes the group without the public function."""
        if distributed.is_initialized() and distributed.get_world_size() == group.placement.size:
            group.join()

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        nonlocal has_compared
        if has_compared:
            return
        has_compared = True
        with patches.guarding(TORCH):
            notice_group()
            if group.has_joined:
                _compare_gradients(library, optimizer, group)
            else:
                group.warn(_without_group())

    with (
        wrapping(distributed, "init_process_group", init_process_group),
        wrapping(distributed, "destroy_process_group", destroy_process_group),
        register_optimizer_step_pre_hook(before_step),
    ):
        yield


def _without_group() -> str:
    fix = "Call torch.distributed.init_process_group(), and wrap the model in DistributedDataParallel."
    if "transformers.trainer" in sys.modules:
        fix += " transformers.Trainer does both, but on CPUs only with TrainingArguments(use_cpu=True)."
    return f"an optimizer steps with no process group, so each worker that runs it trains a SEPARATE MODEL. {fix}"


def _compare_gradients(library: ModuleType, optimizer: torch.optim.Optimizer, group: Group) -> None:
    """Workers that hold copies of one model have averaged them by now."""
    trained = (each for part in optimizer.param_groups for each in part["params"])
    whole = [each.grad for each in trained if type(each) is library.nn.Parameter and each.grad is not None]
    dense = [each for each in whole if not each.is_sparse][-_COMPARED_TENSORS:]
    samples = [each.detach().flatten()[:_COMPARED_NUMBERS].cpu().float().numpy() for each in dense]
    shapes = str([tuple(each.shape) for each in dense])
    own = fingerprint.Fingerprint(sketches={shapes: list(map(fingerprint.sketch, samples))})
    if (other := group.exchange(own)) and own.difference(other):
        group.warn(
            "the workers have different gradients at their first step. Unless you shard or average the model "
            "yourself, they train SEPARATE MODELS. Wrap it in DistributedDataParallel, and call the wrapper."
        )
