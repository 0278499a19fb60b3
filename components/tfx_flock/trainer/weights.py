"""The weights that a `run_fn` has trained last, as they are once it has returned."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tfx_flock.compat.patching import Patch, on_import
from tfx_flock.compat.table import WEIGHTS, Patches
from tfx_flock.frameworks.keras import fits
from tfx_flock.frameworks.keras import weight_checks as in_keras
from tfx_flock.frameworks.torch import weight_checks as in_torch
from tfx_flock.storage.notes import Epoch

if TYPE_CHECKING:
    import torch

_PHASES_KEPT = 8


@dataclass
class _Phase:
    """The epochs, of any number of fits, in which a model has trained one set of its variables."""

    weights: in_keras.Weights
    epochs: list[Epoch] = field(default_factory=list)
    after_last_fit: str = ""
    """The digest of those variables when the model's latest fit had ended."""


class LastWeights:
    """Those of the last Keras model that was fitted or checkpointed, or of the last PyTorch optimizer that stepped."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self.forget()

    def forget(self) -> None:
        self._owner: Callable[[], object] = lambda: None
        self._phases: list[_Phase] = []
        self._of_torch: in_torch.Weights | None = None

    def before_fit(self, model: fits.Model) -> None:
        if model is not self._owner():
            self.forget()

    def on_model(self, model: fits.Model) -> None:
        """It may not have had variables before its first step, and a callback may freeze some."""
        self.before_fit(model)
        if not self._patches.problem(WEIGHTS):
            with self._patches.guarding(WEIGHTS):
                self._owner, weights = weakref.ref(model), in_keras.Weights(model)
                if not (self._phases and self._phases[-1].weights.trains_the_same_as(weights)):
                    self._phases = [*self._phases, _Phase(weights)][-_PHASES_KEPT:]

    def on_epoch(self, epoch: Epoch) -> None:
        """After `on_model`."""
        for phase in self._phases[-1:]:
            phase.epochs.append(epoch)

    def after_fit(self) -> None:
        for phase in self._phases[:-1]:
            phase.after_last_fit = self._digest(phase)

    def on_loop(self, model: fits.Model) -> None:
        """A custom loop saves a checkpoint of it, perhaps after each step."""
        if model is not self._owner():
            self.on_model(model)

    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is not self._owner() and not fits.is_in_fit():
            self.forget()
            with self._patches.guarding(WEIGHTS):
                self._owner, self._of_torch = weakref.ref(optimizer), in_torch.Weights(optimizer)

    def digest(self) -> str:
        """Empty if there is no Keras model."""
        return self._digest(self._phases[-1]) if self._phases else ""

    def origin(self) -> tuple[Epoch | None, bool]:
        """The earlier epoch that had these very weights, if any, and whether no epoch at all has had them."""
        epochs = [epoch for phase in self._phases for epoch in phase.epochs]
        if not (epochs and epochs[-1].weights and self.digest()):
            return None, False
        for phase in reversed(self._phases):
            # An earlier phase's variables say nothing while the later ones have only left them frozen.
            if (digest := self._digest(phase)) == phase.after_last_fit:
                continue
            as_validated = [epoch for epoch in phase.epochs if epoch.weights[:1] == [digest]][-1:]
            as_callbacks_left = [epoch for epoch in phase.epochs if epoch.weights[1:] == [digest]]
            if found := as_validated or as_callbacks_left:
                is_last = found[0] is epochs[-1]
                return (None if is_last else found[0]), False
        return None, True

    def not_numbers(self) -> list[str]:
        with self._patches.guarding(WEIGHTS):
            weights = self._phases[-1].weights if self._phases else self._of_torch
            return weights.not_numbers() if weights else []
        return []

    def _digest(self, phase: _Phase) -> str:
        with self._patches.guarding(WEIGHTS):
            return phase.weights.digest()
        return ""


def install(_patches: Patches, weights: LastWeights) -> Patch:
    return on_import("torch", lambda _: in_torch.watching_steps(weights.on_optimizer))
