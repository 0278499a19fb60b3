"""What there is to tell of a search or a training, read from its state directory."""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Protocol

from tfx_flock import jsonable
from tfx_flock.errors import FlockError
from tfx_flock.jsonable import JsonObject
from tfx_flock.launch.step import Step
from tfx_flock.report import metrics, table
from tfx_flock.search import events, journal
from tfx_flock.search.events import TrialStatus
from tfx_flock.search.ledger import Ledger, Trial
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Point
from tfx_flock.storage.run import State
from tfx_flock.tracking.listener import TrackedRun
from tfx_flock.training.metrics import read_metrics


@dataclass(frozen=True)
class Update:
    """A run as it stands. Its points may repeat those of an earlier update."""

    run: TrackedRun
    points: list[Point] = field(default_factory=list)
    is_final: bool = False
    """Whether no later step can go on with it."""


class Feed(Protocol):
    """The reader of one step, for one listener. It raises OSError or FlockError if the store fails."""

    def read(self, step: TrackedRun, finished: Collection[str]) -> list[Update]:
        """The step's own run first, and then its trials, but for those whose ids are among the `finished`."""


class SearchFeed:
    """The `Feed` of a search, from its journal."""

    def __init__(self, state: State) -> None:
        self._reader, self._writer = journal.Reader(state.journal.within(0)), ""
        self._start_over()

    def read(self, step: TrackedRun, finished: Collection[str]) -> list[Update]:
        contents = self._reader.read()
        if contents.tip and contents.tip[0] != self._writer:  # A new coordinator may have left some events out.
            self._writer = contents.tip[0]
            self._start_over()
        for event in contents.events[self._applied :]:
            self._apply(event)
        if self._ledger.is_empty:
            return [Update(step)]
        if step.status == "completed" and (best := self._ledger.best):
            values = {f"best/{name}": str(value) for name, value in best.values.items()}
            step = replace(step, results={**step.results, "best_trial": best.id, **values})
        begun = [trial for trial in self._ledger.trials_and_repeats() if trial.attempts]
        trials = [self._of_trial(trial, step) for trial in begun if _id_of(trial, step) not in finished]
        return [Update(step, self._best_so_far), *trials]

    def _start_over(self) -> None:
        self._ledger, self._applied = Ledger(), 0
        self._times: dict[tuple[str, int], float] = {}
        self._best_so_far: list[Point] = []

    def _apply(self, event: events.Event) -> None:
        ledger = self._ledger
        ledger.apply(event)
        self._applied += 1
        if isinstance(event, events.Measured | events.Progressed):
            self._times[event.trial, event.step] = event.time
        elif isinstance(event, events.Settled) and event.trial in ledger.trials and ledger.leader:
            done = len(ledger.trials) - ledger.counts[TrialStatus.WAITING] - ledger.counts[TrialStatus.RUNNING]
            self._best_so_far.append(Point(done, event.time, {"best_score": ledger.leader.score or 0.0}))

    def _of_trial(self, trial: Trial, step: TrackedRun) -> Update:
        last_seen = trial.attempts[-1].ended or self._ledger.last_time
        by_step: defaultdict[int, dict[str, float]] = defaultdict(dict)
        for name, curve in metrics.curves(trial, self._ledger.objective).items():
            for number, value in curve.items():
                by_step[number][name] = value
        points = [Point(at, self._times.get((trial.id, at), last_seen), by_step[at]) for at in sorted(by_step)]
        started = trial.attempts[0].started
        run = TrackedRun(_id_of(trial, step), "trial", f"trial {trial.id}", dict(trial.values), started, step.id)
        if trial.is_settled or step.ended:
            found = {"score": trial.score, "seconds": trial.seconds, "error": table.last_error(trial)}
            has_status = trial.is_settled or trial.status is TrialStatus.UNFINISHED
            results = {name: value for name, value in found.items() if value is not None}
            run = replace(
                run, status=trial.status.value if has_status else "interrupted", ended=last_seen, results=results
            )
        return Update(run, points, is_final=trial.is_settled)


class TrainingFeed:
    """The `Feed` of a training, from the parts of its curves."""

    def __init__(self, state: State, step: Step) -> None:
        self._state, self._step = State(state.place.within(0)), step
        self._points: list[Point] = []
        self._parts_read: defaultdict[str, int] = defaultdict(int)
        self._hyperparameters: JsonObject | None = None

    def read(self, step: TrackedRun, finished: Collection[str]) -> list[Update]:
        if self._hyperparameters is None:
            self._hyperparameters = self._read_hyperparameters()
        for run in (run for run in self._state.runs() if run.execution == self._step.execution):
            while part := run.curve_part(self._parts_read[run.name]).read():
                self._points += part.points
                self._parts_read[run.name] += 1
        if step.status == "completed" and not self._points:
            self._points = self._read_tensorboard()
        return [Update(replace(step, parameters={**step.parameters, **self._hyperparameters}), self._points)]

    def _read_hyperparameters(self) -> JsonObject:
        for artifact in self._step.inputs.get("hyperparameters", ()):
            for file in Location.of(artifact.uri, 0).files():
                with contextlib.suppress(ValueError, KeyError, TypeError):  # run_fn says what is wrong with it.
                    return jsonable.load(JsonObject, json.loads(file.read())["values"])
        return {}

    def _read_tensorboard(self) -> list[Point]:
        """For a loop that tells only TensorBoard."""
        by_step: dict[int, Point] = {}
        with contextlib.suppress(FlockError):
            for name, points in read_metrics(self._step.output("model_run").uri).items():
                for point in points:
                    by_step.setdefault(point.step, Point(point.step, point.wall_time, {})).metrics[name] = point.value
        return [by_step[number] for number in sorted(by_step)]


def _id_of(trial: Trial, step: TrackedRun) -> str:
    return f"{step.id}-{trial.id}"
