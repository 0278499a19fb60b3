"""The weights that a `run_fn` has trained last, as they are once it has returned."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfx_flock.compat.patching import Patch, on_import
from tfx_flock.compat.table import WEIGHTS, Patches
from tfx_flock.frameworks.keras import fits
from tfx_flock.frameworks.keras import weight_checks as in_keras
from tfx_flock.frameworks.torch import weight_checks as in_torch
from tfx_flock.storage.notes import Epoch

if TYPE_CHECKING:
    import torch


class LastWeights:
    """Those of the last Keras model that was fitted or checkpointed, or of the last PyTorch optimizer that stepped."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._weights: in_keras.Weights | in_torch.Weights | None = None
        self._owner = 0
        """The id of their model or optimizer."""
        self._epochs: list[Epoch] = []

    def forget(self) -> None:
        self._weights, self._owner, self._epochs = None, 0, []

    def on_model(self, model: fits.Model) -> None:
        self._weights, self._owner = None, id(model)
        if not self._patches.problem(WEIGHTS):
            with self._patches.guarding(WEIGHTS):
                self._weights = in_keras.Weights(model)

    def on_loop(self, model: fits.Model) -> None:
        """A custom loop saves a checkpoint of it, perhaps after each step."""
        if id(model) != self._owner:
            self.forget()
            self.on_model(model)

    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if id(optimizer) != self._owner and not fits.is_in_fit():
            self.forget()
            with self._patches.guarding(WEIGHTS):
                self._weights, self._owner = in_torch.Weights(optimizer), id(optimizer)

    def on_epoch(self, epoch: Epoch) -> None:
        self._epochs.append(epoch)

    def digest(self) -> str:
        if isinstance(self._weights, in_keras.Weights):
            with self._patches.guarding(WEIGHTS):
                return self._weights.digest()
        return ""

    def earlier_epoch(self) -> Epoch | None:
        """The epoch of the last fit that had these very weights, unless that is its last."""
        digest = self.digest()
        same = [epoch for epoch in self._epochs if digest and epoch.weights == digest]
        return same[-1] if same and same[-1] is not self._epochs[-1] else None

    def not_numbers(self) -> list[str]:
        with self._patches.guarding(WEIGHTS):
            return self._weights.not_numbers() if self._weights else []
        return []


def install(_patches: Patches, weights: LastWeights) -> Patch:
    return on_import("torch", lambda _: in_torch.watching_steps(weights.on_optimizer))
