"""Shows a running search in the step's output: one live line on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import contextlib
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from tfx_flock.errors import FlockError
from tfx_flock.report import summary
from tfx_flock.search import events, journal
from tfx_flock.search.ledger import Ledger, Trial
from tfx_flock.storage.location import OUTAGE_SECONDS
from tfx_flock.storage.run import Run, State

_PLAIN_SECONDS = 15.0
_MAX_CAUSES = 20


class LiveView:
    """The progress display of one search."""

    def __init__(self, state: State, label: str, console: Console | None = None) -> None:
        self._reader = journal.Reader(state.journal)
        self._label = label
        self._console = console or Console(stderr=True)
        self._ledger, self._applied, self._writer = Ledger(), 0, ""
        self._bar: Progress | None = None
        self._last_line, self._next_read = "", 0.0
        self._run: Run | None = None
        self._causes: set[str] = set()
        self._said: set[str] = set()

    def __enter__(self) -> LiveView:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._run:
                self._next_read = 0.0
                self.show(self._run)
        finally:
            if self._bar:
                self._bar.stop()

    def ledger(self, patience: float = OUTAGE_SECONDS) -> Ledger:
        """The search as it stands now. Only what is new is read."""
        self._reader.directory = self._reader.directory.within(patience)
        contents = self._reader.read()
        if contents.tip and contents.tip[0] != self._writer:
            # A new coordinator may have left out what the old one never acknowledged.
            self._ledger, self._applied, self._writer = Ledger(), 0, contents.tip[0]
        for event in contents.events[self._applied :]:
            is_resuming = (
                not self._ledger.is_empty and self._run is not None and self._ledger.opened.run != self._run.name
            )
            self._ledger.apply(event)
            if isinstance(event, events.Opened) and self._run and event.run == self._run.name:
                if is_resuming:
                    self._tell_of_resuming()
                for warning in event.warnings:
                    self._say_once(f"WARNING: {warning}")
            elif isinstance(event, events.Settled) and event.status is events.TrialStatus.FAILED:
                self._tell_of_failure(self._ledger[event.trial])
        self._applied = max(self._applied, len(contents.events))
        return self._ledger

    def show(self, run: Run) -> None:
        self._run = run
        if time.monotonic() < self._next_read:
            return
        # The coordinator reports a damaged journal itself, and a display is not worth the step.
        with contextlib.suppress(FlockError, OSError):
            ledger = self.ledger(patience=0)
            if ledger.trials and ledger.opened.run == run.name:
                self._draw(summary.summarise(ledger, time.time()))

    def _tell_of_resuming(self) -> None:
        counts = self._ledger.counts
        kinds = ", ".join(f"{counts[status]} {status.value}" for status in events.TrialStatus if counts[status])
        place = self._reader.directory.parent
        self._say_once(
            f"resuming the search in {place}: {len(self._ledger.trials)} trials taken over ({kinds or 'none'})"
        )

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._say(line)

    def _tell_of_failure(self, trial: Trial) -> None:
        """Each cause once, as many trials tend to fail alike."""
        cause = ((trial.message or "").strip().splitlines() or [""])[-1][:500]
        is_current = self._run is not None and self._ledger.opened.run == self._run.name
        if is_current and cause not in self._causes and len(self._causes) < _MAX_CAUSES:
            self._causes.add(cause)
            self._say(f"ERROR: trial {trial.id} failed: {cause}")

    def _draw(self, state: summary.Summary) -> None:
        line = str(state)
        if not self._console.is_terminal or self._console.is_dumb_terminal:
            self._next_read = time.monotonic() + _PLAIN_SECONDS
            if line != self._last_line:
                self._say(line)
        else:
            if self._bar is None:
                words = TextColumn("{task.fields[line]}", markup=False, table_column=Column(overflow="fold"))
                self._bar = Progress(
                    TextColumn("{task.description}", markup=False), BarColumn(16), words, console=self._console
                )
                self._bar.add_task(f"[{self._label}]", total=None, line=line)
                self._bar.start()
            done = state.done
            total = done if state.end_reason else state.max_trials
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, line=line)
        self._last_line = line

    def _say(self, line: str) -> None:
        self._console.print(f"[{self._label}] {line}", markup=False, highlight=False, emoji=False, soft_wrap=True)
