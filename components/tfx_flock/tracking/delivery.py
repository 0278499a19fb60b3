"""Keeps one listener up to date, on a thread of its own, so that the step never waits for it."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tfx_flock.errors import FlockError
from tfx_flock.storage.notes import Note, Point
from tfx_flock.tracking.feeds import Feed, Update
from tfx_flock.tracking.listener import Listener, TrackedRun

_T = TypeVar("_T")

CLOSING_SECONDS = 10.0
"""The most that a step waits at its end, while its listener is catching up."""
STUCK_SECONDS = 5.0
"""A step does not wait for a call that has taken this long."""
POINTS_PER_CALL = 200
_LAST_CALL_SECONDS = 2.0
_LONGEST_PAUSE = 60.0
_LAST_TRIES, _PAUSE_AT_END = 3, 0.3


@dataclass
class Sent:
    """What a listener has been told. It is stored, so that a resumed step repeats none of it."""

    finished: list[str] = field(default_factory=list)
    steps: dict[str, dict[str, int]] = field(default_factory=dict)
    """The last step of each metric, for each run that may go on."""


class Delivery:
    """The thread of one listener."""

    def __init__(
        self, listener: Listener, feed: Feed, step: TrackedRun, note: Note[Sent], say: Callable[[str], None]
    ) -> None:
        self._listener, self._feed, self._step, self._note = listener, feed, step, note
        self._say, self._warning = say, f"WARNING: the listener {type(listener).__name__}"
        self._interval = 1.0 if note.place.is_nearby else 30.0
        self._sent: Sent | None = None
        self._open: set[str] = set()
        self._ended: set[str] = set()
        self._failed_at: dict[str, float] = {}
        self._has_news = self._is_complete = False
        self._call_began = self._deadline = math.inf
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tfx-flock-listener", daemon=True)
        self._thread.start()

    def close(self, ended: TrackedRun, seconds: float) -> None:
        self._deadline, self._step = time.monotonic() + seconds, ended
        self._closing.set()

    def wait(self) -> None:
        """After `close`. The thread makes no further call once this has returned."""
        while self._thread.is_alive() and time.monotonic() < min(self._deadline, self._call_began + STUCK_SECONDS):
            self._thread.join(0.02)
        self._deadline = -math.inf
        if not self._is_complete:
            self._say(f"{self._warning} has not been told everything, as it was slow or failing when the step ended.")

    @property
    def _has_time(self) -> bool:
        return time.monotonic() < self._deadline - _LAST_CALL_SECONDS

    def _run(self) -> None:
        pause, last_tries = self._interval, _LAST_TRIES
        with contextlib.suppress(_GivenUp):
            while last_tries:
                step, is_up_to_date = self._step, False
                with contextlib.suppress(OSError, FlockError):  # The step reports the store's failures itself.
                    is_up_to_date = self._send_round(step)
                if not step.ended:
                    pause = self._interval if is_up_to_date else min(2 * pause, _LONGEST_PAUSE)
                    self._closing.wait(pause)
                elif is_up_to_date or not self._has_time:
                    self._is_complete = is_up_to_date
                    return
                else:
                    last_tries -= 1
                    time.sleep(_PAUSE_AT_END)

    def _send_round(self, step: TrackedRun) -> bool:
        """Returns whether the listener now knows all. A trial that fails goes last, so that it holds no other up."""
        sent = self._sent = self._sent or self._timed(self._note.read) or Sent()
        own, *trials = self._timed(self._feed.read, step, set(sent.finished))
        trials.sort(key=lambda update: self._failed_at.get(update.run.id, 0.0))
        is_whole = self._send(Update(replace(own.run, status="running", ended=None), own.points), sent)
        if own.run.id in self._open:
            # At the end, the step's own run is closed even if some trials must be left out.
            is_whole &= all(self._has_time and self._send(update, sent) for update in trials)
            if step.ended:
                is_whole &= self._send(Update(own.run), sent)
        if self._has_news:
            with contextlib.suppress(OSError):
                self._timed(self._note.write, sent)
                self._has_news = False
        return is_whole

    def _send(self, update: Update, sent: Sent) -> bool:
        run, listener = update.run, self._listener
        running = replace(run, status="running", ended=None, results={})
        try:
            if run.id not in self._open:
                self._timed(listener.on_start, running)
                self._open.add(run.id)
            fresh = _untold(update.points, sent.steps.setdefault(run.id, {}))
            for start in range(0, len(fresh), POINTS_PER_CALL):
                if not self._has_time:
                    return False
                points = fresh[start : start + POINTS_PER_CALL]
                steps = {name: point.step for point in points for name in point.metrics}
                self._timed(listener.on_metrics, running, points)
                sent.steps[run.id].update(steps)
                self._has_news = True
            if run.ended and run.id not in self._ended:
                self._timed(listener.on_end, run)
                self._ended.add(run.id)
        except _GivenUp:
            raise
        except (Exception, SystemExit) as error:
            if not self._failed_at:
                self._say(f"{self._warning} raised {error!r:.500}. The step goes on, and tries it again.")
            self._failed_at[run.id] = time.monotonic()
            return False
        if update.is_final:
            sent.finished.append(run.id)
            del sent.steps[run.id]
            self._has_news = True
        return True

    def _timed(self, function: Callable[..., _T], *arguments: object) -> _T:
        if time.monotonic() > self._deadline:
            raise _GivenUp
        self._call_began = time.monotonic()
        try:
            return function(*arguments)
        finally:
            self._call_began = math.inf


def _untold(points: list[Point], told: dict[str, int]) -> list[Point]:
    """A step that goes back, as after a restart, is left out."""
    last_steps, found = dict(told), []
    for point in points:
        if metrics := {name: value for name, value in point.metrics.items() if point.step > last_steps.get(name, -1)}:
            found.append(replace(point, metrics=metrics))
            last_steps.update(dict.fromkeys(metrics, point.step))
    return found


class _GivenUp(Exception):
    """The step has stopped waiting, so the thread ends."""
