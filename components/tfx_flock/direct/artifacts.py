"""Makes the input artifacts of a step from paths and from earlier results."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import keras_tuner
from tfx import types
from tfx.types import standard_artifacts

from tfx_flock import jsonable
from tfx_flock.direct.result import Result
from tfx_flock.errors import ConfigError, DataError
from tfx_flock.runtime.program import Artifacts
from tfx_flock.storage.location import BRIEF_SECONDS, Location
from tfx_flock.tuner.outputs import BEST

PathLike: TypeAlias = "str | os.PathLike[str]"
Input: TypeAlias = "PathLike | types.Artifact | Result | None"
Examples: TypeAlias = "PathLike | types.Artifact | Mapping[str, PathLike] | None"
HyperParameters: TypeAlias = "Input | keras_tuner.HyperParameters | Mapping[str, object]"

_SPLIT = "Split-"
_KINDS = {
    "examples": standard_artifacts.Examples,
    "schema": standard_artifacts.Schema,
    "transform_graph": standard_artifacts.TransformGraph,
    "base_model": standard_artifacts.Model,
    "model": standard_artifacts.Model,
    "model_run": standard_artifacts.ModelRun,
    "hyperparameters": standard_artifacts.HyperParameters,
    "best_hyperparameters": standard_artifacts.HyperParameters,
    "tuner_results": standard_artifacts.TunerResults,
    "warm_start": standard_artifacts.TunerResults,
}
_OUTPUT_FOR = {"hyperparameters": "best_hyperparameters", "warm_start": "tuner_results", "base_model": "model"}


def at(key: str, place: Location) -> types.Artifact:
    artifact = _KINDS[key]()
    artifact.uri = place.uri
    return artifact


def inputs(folder: Location, given: Mapping[str, object]) -> Artifacts:
    """What is not laid out as an artifact yet gets one in `folder`."""
    return {key: [_input(key, value, folder / key)] for key, value in given.items() if value is not None}


def _input(key: str, value: object, own: Location) -> types.Artifact:
    if isinstance(value, _KINDS[key]):
        return value
    if isinstance(value, Result):
        if (uri := value.outputs.get(_OUTPUT_FOR.get(key, key))) is None:
            raise ConfigError(f"{key}=...: that result has none. It has {', '.join(value.outputs)}.")
        return at(key, Location.of(uri))
    if key == "hyperparameters" and isinstance(value, keras_tuner.HyperParameters | Mapping):
        (own / BEST).write_json(_config_of(value))
        return at(key, own)
    if key == "examples" and isinstance(value, Mapping):
        return _linked_examples(value, own)
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ConfigError(f"{key}={value!r:.100}: it must be a path. A channel has a value only in a pipeline.")
    place = Location.of(value, BRIEF_SECONDS)
    if key == "examples":
        return _examples(place, own)
    if place.names():
        return at(key, _model_artifact(place) if key == "base_model" else place)
    if key not in ("schema", "hyperparameters") or place.name not in place.parent.names() or place.is_directory():
        raise DataError(f"{key}={os.fspath(value)!r}: there is no folder with files at {place}.")
    (own / (BEST if key == "hyperparameters" else place.name)).write(place.read())
    return at(key, own)


def _config_of(given: keras_tuner.HyperParameters | Mapping[str, object]) -> object:
    config = dict(given) if isinstance(given, Mapping) else given.get_config()
    try:
        return jsonable.plain(config if set(config) == {"space", "values"} else {"space": [], "values": config})
    except TypeError as error:
        raise ConfigError(f"hyperparameters=...: {error}. Its values must be numbers, text or lists.") from None


def _model_artifact(place: Location) -> Location:
    if "Format-Serving" in place.names():
        return place
    if place.name == "Format-Serving":
        return place.parent
    raise DataError(f"base_model: {place} is no Trainer's model. Give its Format-Serving folder, or train()'s result.")


def _examples(place: Location, own: Location) -> types.Artifact:
    names = place.names()
    if splits := [name.removeprefix(_SPLIT) for name in names if name.startswith(_SPLIT)]:
        return _with_splits(place, splits)
    if not place.is_local:
        raise DataError(
            f"examples: {place} must hold the folders {_SPLIT}train and {_SPLIT}eval, as ExampleGen's does."
        )
    if os.path.isfile(place.uri) or not os.path.exists(place.uri):
        return _linked_examples({"train": place.uri}, own)
    if "train" in names and (place / "train").is_directory():
        folders = [name for name in names if (place / name).is_directory() and _is_visible(name)]
        return _linked_examples({name: (place / name).uri for name in folders}, own, needs_files=False)
    # Taking them all for training could train on the rows that were meant for evaluation.
    raise DataError(
        f"examples: {place} has no folder {_SPLIT}train or train, so it is unclear which files are for training. "
        "Name them, as in examples={'train': 'data/train*', 'eval': 'data/eval*'}."
    )


def _linked_examples(splits: Mapping[object, object], own: Location, needs_files: bool = True) -> types.Artifact:
    if not own.is_local:
        raise DataError(
            f"examples: with a root in a bucket, give a folder there that has {_SPLIT}train and {_SPLIT}eval."
        )
    for split, pattern in {"eval": None, **splits}.items():
        if not (isinstance(split, str) and split.replace("-", "_").isidentifier()):
            raise ConfigError(f"examples: {split!r} is no name for a split. Use such names as 'train' and 'eval'.")
        os.makedirs(folder := (own / f"{_SPLIT}{split}").uri)
        files = [] if pattern is None else _files(split, pattern)
        if not files and pattern is not None and (needs_files or split == "train"):
            raise DataError(f"examples: there is no file at {pattern}.")
        has_namesakes = len({file.name for file in files}) < len(files)
        for number, file in enumerate(files):
            Path(folder, f"{number:06d}-{file.name}" if has_namesakes else file.name).symlink_to(file)
    return _with_splits(own, list(dict.fromkeys([*map(str, splits), "eval"])))


def _files(split: str, pattern: object) -> list[Path]:
    if not (isinstance(pattern, str | os.PathLike) and (place := Location.of(pattern)).is_local):
        raise ConfigError(
            f"examples[{split!r}]={pattern!r:.100}: it must be a file, folder or pattern on this machine."
        )
    matches = [Path(place.uri)]
    if not os.path.exists(place.uri):
        matches = [match for match in map(Path, glob.glob(place.uri)) if _is_visible(match.name)]
    found: dict[Path, Path] = {}
    for match in sorted(matches):
        # Unlike Path.rglob, this follows links to folders.
        inner = sorted(map(Path, glob.glob("**", root_dir=match, recursive=True))) if match.is_dir() else [Path()]
        for file in (match / each for each in inner if all(map(_is_visible, each.parts))):
            if file.is_file():
                found.setdefault(file.resolve(), file)
    return list(found.values())


def _is_visible(name: str) -> bool:
    """Not such names as `.ipynb_checkpoints` and `_SUCCESS`."""
    return not name.startswith((".", "_"))


def _with_splits(place: Location, splits: list[str]) -> types.Artifact:
    artifact = at("examples", place)
    artifact.split_names = json.dumps(splits)
    return artifact
