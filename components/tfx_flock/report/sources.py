"""Finds a search from whatever a user has to hand: a path, an artifact or a channel."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from tfx_flock import jsonable
from tfx_flock.errors import ConfigError, DataError
from tfx_flock.jsonable import JsonObject
from tfx_flock.report import cost, record, states, status
from tfx_flock.search.ledger import Ledger
from tfx_flock.storage.location import BRIEF_SECONDS, Location
from tfx_flock.storage.run import POINTER

if TYPE_CHECKING:
    from tfx import types

    from tfx_flock.direct.result import Result

Source: TypeAlias = "str | os.PathLike[str] | types.Artifact | types.Channel | Result"

UNFINISHED = "tuner/unfinished"
"""Marks a row of `RESULTS`. Names with that prefix are no hyperparameters."""
RESULTS = "tuner_results.json"


@dataclass(frozen=True)
class Found:
    """A search that has been found and read."""

    title: str
    ledger: Ledger
    cost: cost.Cost | None = None
    failure: str | None = None
    """Why the job ended, if the journal could not record that."""


class OnlyRows(DataError):
    """The artifact has a list of trials and no more, as the stock Tuner's has."""

    results: Location


def place_of(source: Source) -> Location:
    if isinstance(source, str | os.PathLike):
        place = Location.of(source, BRIEF_SECONDS)
        return place.parent if place.name in (RESULTS, record.NAME) else place
    if isinstance(uri := getattr(source, "uri", None), str) and uri:
        return place_of(uri)
    if isinstance(outputs := getattr(source, "outputs", None), dict) and isinstance(outputs.get("tuner_results"), str):
        return place_of(outputs["tuner_results"])
    if getattr(source, "type_name", None) != "TunerResults":
        raise ConfigError(
            f"{source!r:.200} is no search. Give a path, tune()'s result, or a Tuner's outputs['tuner_results']."
        )
    artifacts: Sequence[types.Artifact] = list(source.get()) if hasattr(source, "get") else []
    if not artifacts:
        raise DataError(
            "The channel holds no artifact: only InteractiveContext.run fills it. "
            "After any other runner, give the pipeline root."
        )
    return place_of(artifacts[-1])


def search(source: Source) -> Found:
    names = (place := place_of(source)).names()
    if record.NAME in names:
        return Found(*record.read(place), cost.note_in(place).read())
    try:
        state, ledger = states.latest_search(place.uri)
    except DataError:
        if RESULTS not in names:
            raise
        why = "its state directory is gone" if POINTER in names else "it is not from a tfx-flock search"
        error = OnlyRows(f"{place} has only its trials' scores, as {why}. tfx_flock.load_search reads those.")
        error.results = place
        raise error from None
    step = status.describe(state, ledger)
    stopped = f"The step was {step.state}." if step.state in ("cancelled", "abandoned") else None
    return Found(step.title, ledger, step.cost, step.error or stopped)


def results_of(source: Source) -> Location:
    """The `tuner_results` folder."""
    if RESULTS in (place := place_of(source)).names():
        return place
    runs = states.latest_search(place.uri)[0].runs()
    if not (runs and (result := runs[-1].search_result.read()) and result.results):
        raise DataError(f"The latest search under {place} has published no results. Give an earlier `tuner_results`.")
    return Location.of(result.results)


def rows_of(results: Location) -> list[JsonObject]:
    """The completed trials, best first."""
    try:
        return jsonable.load(list[JsonObject], (results / RESULTS).read_json())
    except (FileNotFoundError, ValueError) as error:
        problem = f"cannot read {results / RESULTS} as a list of trials ({type(error).__name__})"
        raise DataError(f"{problem}. Give a Tuner's `tuner_results`.") from None
