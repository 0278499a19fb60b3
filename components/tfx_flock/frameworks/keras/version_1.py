"""Continues a trial from a version 1 checkpoint, which has a fit's weights, optimizer and history and no more."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tfx_flock import jsonable
from tfx_flock.compat.names import Search
from tfx_flock.frameworks.keras.fits import Fit, History
from tfx_flock.jsonable import Json

Epochs = list[tuple[int, dict[str, float]]]


@dataclass(frozen=True)
class _Record:
    """The JSON file beside the weights."""

    epochs: Epochs
    is_last: bool
    build_config: Json


def restore(fit: Fit, stem: Path, say: Callable[[str], None]) -> Epochs:
    """Returns the epochs that `fit` now skips."""
    if not (file := Path(f"{stem}.json")).exists():
        return []
    model, record = fit.model, jsonable.load(_Record, json.loads(file.read_text()))
    try:
        with model.distribute_strategy.scope():
            if not model.built:
                model.build_from_config(record.build_config)
            if hasattr(model.optimizer, "build") and not getattr(model.optimizer, "built", False):
                model.optimizer.build(model.trainable_variables)
            model.load_weights(f"{stem}.weights.h5")
    except Exception as error:
        say(f"WARNING: a fit runs from its start, as its version 1 checkpoint did not load: {error}")
        return []
    say("WARNING: a fit resumes from a version 1 checkpoint, so its callbacks and the order of its data start afresh.")
    fit.arguments["initial_epoch"] = fit.epochs.stop if record.is_last else record.epochs[-1][0] + 1
    for saver in (each for each in fit.callbacks if isinstance(each, Search.best_epoch_saver.get())):
        # So that a worse epoch cannot replace the best weights that the checkpoint has.
        for value in (saver.objective.get_value(logs) for _, logs in record.epochs if saver.objective.has_value(logs)):
            if saver.objective.better_than(value, saver.best_value):
                saver.best_value = value
    return record.epochs


def prepend(epochs: Epochs, history: History) -> None:
    history.epoch = [epoch for epoch, _ in epochs] + list(history.epoch)
    for name in epochs[-1][1] if epochs else ():
        history.history[name] = [logs[name] for _, logs in epochs if name in logs] + history.history.get(name, [])
