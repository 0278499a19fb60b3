"""Whether the parameters that PyTorch has trained are NaN."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class Weights:
    """The parameters of one optimizer. It does not keep the optimizer's own state alive."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._groups = [group["params"] for group in optimizer.param_groups]

    def not_numbers(self) -> list[str]:
        found = []
        for number, parameter in enumerate(each for group in self._groups for each in group):
            # Asking a sharded tensor as a whole would wait for the other workers.
            own = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            if own.numel() and own.untyped_storage().size() and not own.detach().isfinite().all():
                found.append(f"parameter {number} of shape {tuple(parameter.shape)}")
        return found


@contextlib.contextmanager
def watching_steps(tell: Callable[[torch.optim.Optimizer], None]) -> Iterator[None]:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    with register_optimizer_step_post_hook(lambda optimizer, *_: tell(optimizer)):
        yield
