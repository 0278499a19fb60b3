"""The `weights` folder of `tuner_results`: how it is published, and how a model is loaded from it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tfx_flock import jsonable
from tfx_flock.errors import ConfigError, DataError
from tfx_flock.jsonable import JsonObject
from tfx_flock.report import sources
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Note

if TYPE_CHECKING:
    import keras
    import keras_tuner
    from keras_tuner.engine.trial import Trial

_FOLDER = "weights"


@dataclass(frozen=True)
class _Entry:
    """One trial whose weights were to be kept."""

    trial_id: str
    hyperparameters: JsonObject
    file: str | None


@dataclass(frozen=True)
class _Index:
    """The list of kept weights."""

    trials: list[_Entry]
    """Best first."""


def publish(results: Location, best: list[Trial], files: dict[str, Location]) -> list[str]:
    """Returns the trials that have no weights."""
    entries = []
    for trial in best:
        name: str | None = f"{trial.trial_id}.weights.h5"
        try:
            with tempfile.TemporaryDirectory() as folder:
                files[trial.trial_id].download(copy := Path(folder, "copy"))
                (results / _FOLDER / f"{name}").take(copy)
        except (KeyError, FileNotFoundError):
            name = None
        entries.append(_Entry(trial.trial_id, jsonable.plain(trial.hyperparameters.get_config()), name))
    _index(results).write(_Index(entries))
    return [entry.trial_id for entry in entries if not entry.file]


def load_best_model(
    uri: sources.Source,
    build: Callable[[keras_tuner.HyperParameters], keras.Model] | keras_tuner.HyperModel,
    rank: int = 0,
) -> keras.Model:
    """The model of a search that had `Search(keep_best=...)`, with the weights of its best epoch.

    Args:
        uri: `tuner_results` as a path, an artifact or a channel, or a pipeline root, whose latest search is read.
        build: the function or HyperModel that made the search's models. It gets that trial's hyperparameters.
        rank: 0 for the best trial, 1 for the next, and so on.
    """
    import keras_tuner

    from tfx_flock.frameworks.keras import weights_file

    results = sources.results_of(uri)
    if (index := _index(results).read()) is None:
        raise DataError(f"{results} has no weights. Give its Tuner search=Search(keep_best=1).")
    if not 0 <= rank < len(index.trials):
        raise ConfigError(
            f"rank={rank!r}: {results} has ranks 0 to {len(index.trials) - 1}. Raise Search(keep_best=...)."
        )
    if (entry := index.trials[rank]).file is None:
        raise DataError(f"No weights were kept of trial {entry.trial_id}. The Tuner's output says why.")
    make = build.build if isinstance(build, keras_tuner.HyperModel) else build
    model = make(keras_tuner.HyperParameters.from_config(entry.hyperparameters))
    with tempfile.TemporaryDirectory() as folder:
        (results / _FOLDER / entry.file).download(copy := Path(folder, "model.weights.h5"))
        weights_file.load(model, copy)
    return model


def _index(results: Location) -> Note[_Index]:
    return Note(results / _FOLDER / "index.json", _Index)
