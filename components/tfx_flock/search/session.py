"""Opens a search: checks its journal, takes it over, and brings the oracle back to where it was."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tfx_flock.errors import JournalError
from tfx_flock.search import compatibility, journal
from tfx_flock.search.agenda import Agenda
from tfx_flock.search.chief import Chief, Rules
from tfx_flock.search.interfaces import Oracle, Pruner
from tfx_flock.storage import Location

_CHECKPOINT = re.compile(r"(?P<trial>.+)-(?P<attempt>[1-9][0-9]*)-(final|step[0-9]+)\.zip")


def checkpoints_of(state: Location) -> Location:
    return state / "checkpoints"


def steady_clock() -> Callable[[], float]:
    """Seconds since 1970 that never jump, so that setting the clock expires no lease."""
    offset = time.time() - time.monotonic()
    return lambda: offset + time.monotonic()


class Session:
    """One chief's tenure.

    Args:
        about: the fields of the `opened` event that the oracle cannot know: `run`, `data`, `workers`.

    Raises:
        JournalError: the journal is damaged, or belongs to another search. Nothing has been written.
    """

    def __init__(
        self,
        state: Location,
        oracle: Oracle,
        rules: Rules,
        about: dict[str, Any],
        pruner: Pruner | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.oracle = oracle
        self._checkpoints = checkpoints_of(state)
        self._janitor = ThreadPoolExecutor(1 if state.is_local else 16)
        opened = {**about, **oracle.describe(), "timeout": rules.search.timeout}
        opened["workers_per_trial"] = rules.search.workers_per_trial
        opened["signature"] = {**opened["signature"], "data": opened.pop("data")}
        reader = journal.Reader(journal.journal_of(state))
        _check(reader.read(), opened, state)
        self._writer = journal.Writer(reader, opened["run"], self._discard)
        history = self._writer.inherited
        _check(history, opened, state)
        earlier = [event for event in history.events if event["event"] == "opened"]
        if earlier and earlier[-1].get("config") != opened.get("config"):
            history.warnings.append("custom_config has changed since the last run, whose scores are kept all the same.")
        if history.warnings:
            opened["warnings"] = history.warnings
        oracle.replay(history.events)
        opened["seed"] = oracle.describe()["seed"]
        self.chief = Chief(history.events, opened, rules, clock or steady_clock(), pruner)
        self.agenda = Agenda(self.chief, oracle)
        self._kept = {t.id: t.checkpoint for t in self.chief.ledger.trials.values() if t.checkpoint}

    def take_batch(self) -> list[journal.Event]:
        batch, self.chief.outbox = self.chief.outbox, []
        return batch

    def write(self, batch: list[journal.Event]) -> None:
        """Makes a batch durable, then deletes the checkpoints that it supersedes. Any one thread may call it."""
        self._writer.append(batch)
        for event in batch:
            if event["event"] == "saved" or (event["event"] == "finished" and not event["retry"]):
                self._keep(event["trial"], event.get("checkpoint"))
            for trial_id in event.get("spent", ()):
                self._keep(trial_id, None)

    def close(self) -> None:
        """Deletes what no later run could use, including whatever void attempts have saved."""
        trials = self.chief.ledger.trials
        for match in filter(None, map(_CHECKPOINT.fullmatch, self._checkpoints.names())):
            trial = trials.get(match["trial"])  # The folder may hold the user's own files too.
            if trial and int(match["attempt"]) <= len(trial.attempts) and match[0] != trial.checkpoint:
                self._discard(self._checkpoints / match[0])
        self._janitor.shutdown()

    def _keep(self, trial_id: str, checkpoint: str | None) -> None:
        previous = self._kept.pop(trial_id, None)
        if checkpoint:
            self._kept[trial_id] = checkpoint
        if previous and previous != checkpoint:
            self._discard(self._checkpoints / previous)

    def _discard(self, place: Location) -> None:
        self._janitor.submit(place.delete)


def _check(contents: journal.Contents, opened: journal.Event, state: Location) -> None:
    if contents.events and (refusal := compatibility.refusal(contents.events[0]["signature"], opened["signature"])):
        raise JournalError(f"Cannot resume {state}. {refusal}")
