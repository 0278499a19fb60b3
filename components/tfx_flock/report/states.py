"""Finds state directories from whatever path a user has to hand."""

from __future__ import annotations

import os
from collections.abc import Iterator

from tfx_flock.errors import DataError
from tfx_flock.search import journal
from tfx_flock.search.ledger import Ledger
from tfx_flock.steps.run import STATE_FOLDER, Run
from tfx_flock.storage import Location

POINTER = "state_directory.json"
_DEPTH = 4
"""Vertex Pipelines puts a step's folder at ROOT/PROJECT/JOB/TASK."""


def point(folder: Location, state: Location) -> None:
    """Lets `find` get from `folder` to a state directory that lies elsewhere."""
    (folder / POINTER).write_json({"version": 1, "uri": state.uri})


def find(uri: str | os.PathLike[str]) -> list[Location]:
    """The state directories of a pipeline root, of a `tuner_results` artifact, or the one given. Oldest first."""
    place = Location.of(uri)
    states = {state for state in _walk(place, _DEPTH) if _is_state(state)}
    if not states:
        raise DataError(f"{place} holds no tfx-flock step. Give a pipeline root, or a Search(directory=...).")
    return sorted(states, key=lambda state: (_last_started(state), state.uri))


def latest_search(uri: str | os.PathLike[str]) -> tuple[Location, Ledger]:
    for state in reversed(find(uri)):
        if ledger := read(state):
            return state, ledger
    raise DataError(f"No search has begun under {uri}. `tfx-flock status` says why, and `tfx-flock logs` says more.")


def read(state: Location) -> Ledger | None:
    events = journal.Reader(journal.journal_of(state)).read().events
    return Ledger(events) if events else None


def _is_state(place: Location) -> bool:
    return bool(Run.all_in(place) or (journal.journal_of(place) / "claims").names())


def _walk(place: Location, depth: int) -> Iterator[Location]:
    names = place.names()
    if POINTER in names:
        yield Location.of((place / POINTER).read_json()["uri"])
    if ("journal" in names or "runs" in names) and _is_state(place):
        yield place
    elif STATE_FOLDER in names:
        yield from _walk(place / STATE_FOLDER, 1)
    elif depth and POINTER not in names:
        for name in names:
            yield from _walk(place / name, depth - 1)


def _last_started(state: Location) -> float:
    notes = (run.read_note("job") for run in Run.all_in(state)[-1:])
    return max((note["time"] for note in notes if note), default=0.0)
