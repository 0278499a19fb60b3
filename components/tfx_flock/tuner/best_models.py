"""The best trials' weights and directories in `tuner_results`: how they are published, and how they are read."""

from __future__ import annotations

import atexit
import contextlib
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tfx_flock import jsonable
from tfx_flock.errors import ConfigError, DataError
from tfx_flock.jsonable import JsonObject
from tfx_flock.recovery import archive
from tfx_flock.report import sources
from tfx_flock.runtime import staging
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Note

if TYPE_CHECKING:
    import keras
    import keras_tuner
    from keras_tuner.engine.trial import Trial

_SEE_OUTPUT = "The Tuner's output says why."
_FOLDER, _DIRECTORIES = "weights", "trials"


@dataclass(frozen=True)
class _Entry:
    """One trial whose weights were to be kept."""

    trial_id: str
    hyperparameters: JsonObject
    file: str | None
    has_directory: bool = False


@dataclass(frozen=True)
class _Index:
    """The list of kept weights."""

    trials: list[_Entry]
    """Best first."""


def publish(
    results: Location, best: list[Trial], files: dict[str, Location], directories: dict[str, Location]
) -> list[str]:
    """Returns the trials that have neither weights nor a directory."""
    entries = []
    for trial in best:
        name: str | None = f"{trial.trial_id}.weights.h5"
        try:
            with tempfile.TemporaryDirectory() as folder:
                files[trial.trial_id].download(copy := Path(folder, "copy"))
                (results / _FOLDER / f"{name}").take(copy)
        except (KeyError, FileNotFoundError):
            name = None
        has_directory = _unpack(directories.get(trial.trial_id), results / _DIRECTORIES / trial.trial_id)
        entries.append(_Entry(trial.trial_id, jsonable.plain(trial.hyperparameters.get_config()), name, has_directory))
    _index(results).write(_Index(entries))
    return [entry.trial_id for entry in entries if not (entry.file or entry.has_directory)]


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
    if (entry := _entry(results, rank)).file is None:
        hint = "For the files that it wrote, call best_trial_dir." if entry.has_directory else _SEE_OUTPUT
        raise DataError(f"No weights were kept of trial {entry.trial_id}. {hint}")
    make = build.build if isinstance(build, keras_tuner.HyperModel) else build
    model = make(keras_tuner.HyperParameters.from_config(entry.hyperparameters))
    with tempfile.TemporaryDirectory() as folder:
        (results / _FOLDER / entry.file).download(copy := Path(folder, "model.weights.h5"))
        weights_file.load(model, copy)
    return model


def best_trial_dir(uri: sources.Source, rank: int = 0) -> str:
    """The path of what a best trial of a search with `Search(keep_best=...)` wrote to its directory.

    From a bucket it is a copy, which lasts as long as this process. `uri` and `rank` are as for `load_best_model`.
    """
    results = sources.results_of(uri)
    if not (entry := _entry(results, rank)).has_directory:
        raise DataError(
            f"No files were kept of trial {entry.trial_id}. It must write them to "
            "`self.get_trial_dir(trial.trial_id)`, and run to its end. For a Keras model, call load_best_model."
        )
    if (folder := results / _DIRECTORIES / entry.trial_id).is_local:
        return folder.uri
    atexit.register(shutil.rmtree, copy := tempfile.mkdtemp(prefix="tfx-flock-"), ignore_errors=True)
    names = (each.name for each in folder.walk() if not each.is_folder)
    staging.fetch_all({folder / name: staging.place_for(folder, name, Path(copy)) for name in names})
    return copy


def _entry(results: Location, rank: int) -> _Entry:
    if (index := _index(results).read()) is None:
        raise DataError(f"{results} has no weights. Give its Tuner search=Search(keep_best=1).")
    if not 0 <= rank < len(index.trials):
        raise ConfigError(
            f"rank={rank!r}: {results} has ranks 0 to {len(index.trials) - 1}. Raise Search(keep_best=...)."
        )
    return index.trials[rank]


def _unpack(packed: Location | None, target: Location) -> bool:
    """Returns whether the trial had written anything."""
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(FileNotFoundError):
        if packed:
            archive.fetch(packed, Path(folder))
        files = [file for file in Path(folder).rglob("*") if file.is_file()]
        for file in files:
            (target / str(file.relative_to(folder))).take(file)
        return bool(files)
    return False


def _index(results: Location) -> Note[_Index]:
    return Note(results / _FOLDER / "index.json", _Index)
