"""The patch set of a rehearsal: one trial at the default point, and a few batches of each training."""

from __future__ import annotations

from collections.abc import Callable

import keras_tuner
from keras_tuner.engine.trial import Trial

from tfx_flock.compat.patching import Patch, on_import, patched, together, wrapping
from tfx_flock.compat.table import Patches
from tfx_flock.frameworks.keras import few_batches as in_keras
from tfx_flock.frameworks.torch import few_batches as in_torch
from tfx_flock.schedulers import space


def install(_patches: Patches, batches: int, on_cut: Callable[[], None] | None) -> Patch:
    """`on_cut` hears that a PyTorch loader was cut short. Without it, none is."""
    patches = [wrapping(keras_tuner.Oracle, "create_trial", _create_default_trial), in_keras.install(batches)]
    if on_cut:
        patches.append(on_import("torch", lambda _: in_torch.install(batches, on_cut)))
    return together(*patches)


def _create_default_trial(original: Callable[..., Trial], oracle: keras_tuner.Oracle, tuner_id: str) -> Trial:
    with patched(oracle, "max_trials", 1):
        trial = original(oracle, tuner_id)
    if trial.status == "RUNNING":
        hps = trial.hyperparameters
        declared = {hp.name for hp in hps.space}
        oracles_own = {name: value for name, value in hps.values.items() if name not in declared}
        hps.values = {**space.walk(hps.space, lambda _, hp: hp.default), **oracles_own}
    return trial
