"""Opens a search: checks its journal, takes it over, and brings the scheduler back to where it was."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tfx_flock.errors import JournalError
from tfx_flock.search import events, journal, resuming
from tfx_flock.search.coordinator import Coordinator, Rules
from tfx_flock.search.events import Event
from tfx_flock.search.messages import Lease
from tfx_flock.search.scheduler import Scheduler
from tfx_flock.search.scheduler_queue import SchedulerQueue
from tfx_flock.storage.location import Location
from tfx_flock.storage.run import State
from tfx_flock.storage.stores.base import CONNECTIONS

_TRIAL_FILE = re.compile(
    r"(?P<trial>.+)-(?P<attempt>[1-9][0-9]*)-((final|step[0-9]+)\.zip|(best|lead[0-9]+)\.weights\.h5)"
)


def trial_file_name(lease: Lease, step: int | None) -> str:
    """Unique to an attempt, so that a worker that has lost its lease can overwrite nothing."""
    return f"{lease.trial}-{lease.attempt}-{'final' if step is None else f'step{step}'}.zip"


def weights_file_name(lease: Lease, lead: int | None = None) -> str:
    """`lead` numbers those that a trial stores while it still runs."""
    return f"{lease.trial}-{lease.attempt}-{'best' if lead is None else f'lead{lead}'}.weights.h5"


def steady_clock() -> Callable[[], float]:
    """Seconds since 1970 that never jump, so that setting the clock expires no lease."""
    offset = time.time() - time.monotonic()
    return lambda: offset + time.monotonic()


@dataclass(frozen=True)
class RunInfo:
    """What the journal records of a run, beside what the scheduler knows."""

    run: str
    workers: int
    data: dict[str, str]
    config: str | None = None
    code: str | None = None
    spans: Sequence[int] = ()


class Session:
    """One coordinator's tenure.

    Raises:
        JournalError: the journal is damaged, or belongs to another search. Nothing has been written.
    """

    def __init__(
        self,
        state: State,
        scheduler: Scheduler,
        rules: Rules,
        run_info: RunInfo,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.scheduler = scheduler
        self._files = state.trial_files
        self._deleter = ThreadPoolExecutor(1 if state.place.is_nearby else CONNECTIONS - 2)
        about = scheduler.describe()
        signature = events.Signature(about.oracle, about.objective, about.space, run_info.data)
        reader = journal.Reader(state.journal)
        _check(reader.read(), signature, state)
        self._writer = journal.Writer(reader, run_info.run, self._discard)
        history = self._writer.inherited
        _check(history, signature, state)
        history.warnings += resuming.doubts(history.events, run_info.run, run_info.code, run_info.config)
        scheduler.replay(list(events.without_repeats(history.events)))
        opened = events.Opened(
            run=run_info.run,
            signature=signature,
            seed=scheduler.describe().seed,
            max_trials=about.max_trials,
            workers=run_info.workers,
            workers_per_trial=rules.search.workers_per_trial,
            timeout=rules.search.timeout,
            budget=rules.search.budget,
            publishes_unfinished=rules.publishes_unfinished,
            scores_best_epoch=rules.scores_best_epoch,
            keeps_weights=bool(rules.search.keep_best),
            config=run_info.config,
            code=run_info.code,
            warnings=history.warnings,
            spans=list(run_info.spans),
        )
        self.coordinator = Coordinator(history.events, opened, rules, scheduler, clock or steady_clock())
        self.queue = SchedulerQueue(self.coordinator, scheduler)
        ledger = self.coordinator.ledger
        if (raised := ledger.limit("max_trials")) and raised != about.max_trials:
            scheduler.extend(int(raised))
        self._kept = {t.id: t.checkpoint for t in ledger.trials_and_repeats() if t.checkpoint}
        self._leads = {t.id: t.lead.weights for t in ledger.trials.values() if t.lead}
        self._weights, self._journal, self._length = dict(ledger.weights), state.journal, len(history.events)

    def history(self) -> list[Event]:
        """All that is durable, and nothing that a successor has added."""
        return journal.Reader(self._journal).read().events[: self._length]

    def take_batch(self) -> list[Event]:
        batch, self.coordinator.outbox = self.coordinator.outbox, []
        return batch

    def write(self, batch: list[Event]) -> None:
        """Makes a batch durable, then deletes the checkpoints that it supersedes. One thread at a time may call it."""
        if not batch:
            self._writer.check_claim()
            return
        self._writer.append(batch)
        self._length += len(batch)
        for event in batch:
            if isinstance(event, events.Finished) and event.weights:
                self._weights[event.trial] = event.weights
            elif isinstance(event, events.Displaced):
                self._discard(self._files / self._weights.pop(event.trial))
            if isinstance(event, events.Saved) or (isinstance(event, events.Finished) and not event.retry):
                self._keep(self._kept, event.trial, event.checkpoint)
            if isinstance(event, events.Led | events.Settled):
                self._keep(self._leads, event.trial, event.weights if isinstance(event, events.Led) else None)
            for trial_id in event.spent if isinstance(event, events.Settled) else ():
                self._keep(self._kept, trial_id, None)

    def close(self) -> None:
        """Deletes what no later run could use, including whatever void attempts have saved."""
        for match in filter(None, map(_TRIAL_FILE.fullmatch, self._files.names())):
            trial = self.coordinator.ledger.find(match["trial"])  # The folder may hold the user's own files too.
            is_ours = trial is not None and int(match["attempt"]) <= len(trial.attempts)
            if (
                trial
                and is_ours
                and match[0] not in (trial.checkpoint, self._weights.get(trial.id), self._leads.get(trial.id))
            ):
                self._discard(self._files / match[0])
        self._deleter.shutdown()

    def _keep(self, files: dict[str, str], trial_id: str, name: str | None) -> None:
        previous = files.pop(trial_id, None)
        if name:
            files[trial_id] = name
        if previous and previous != name:
            self._discard(self._files / previous)

    def _discard(self, place: Location) -> None:
        self._deleter.submit(place.within(0).delete)


def _check(contents: journal.Contents, signature: events.Signature, state: State) -> None:
    for first in contents.events[:1]:
        if isinstance(first, events.Opened) and (refusal := resuming.refusal(first.signature, signature)):
            raise JournalError(f"Cannot resume {state}. {refusal}")
