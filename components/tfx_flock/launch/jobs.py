"""The jobs of one run: each is submitted once, followed, and known to be over before the next."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from tfx_flock.backends import fallbacks
from tfx_flock.backends import table as backends
from tfx_flock.backends.job import Job, JobState, NoQuota, Status
from tfx_flock.compat import filesystems
from tfx_flock.errors import JobError
from tfx_flock.frameworks.tensorflow import imports
from tfx_flock.launch import failures, resubmission
from tfx_flock.launch.follow import Follower, Next
from tfx_flock.launch.step import Step
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.storage import notes
from tfx_flock.storage.location import BRIEF_SECONDS, OUTAGE_SECONDS
from tfx_flock.storage.notes import Cause
from tfx_flock.storage.polling import EXPECTANT_SECONDS, Backoff
from tfx_flock.storage.run import Run
from tfx_flock.storage.signals import Replaced, Signal, Signals
from tfx_flock.storage.stores.base import Unavailable
from tfx_flock.storage.submission import NUMBER_VARIABLE, Submission

_RELAY_SECONDS = 30.0
_ENDING_SECONDS = 900.0
_LAST_WORDS_SECONDS = 2.0


def job_for(run: Run, shape: Job, settings: BackendSettings, number: int = 1) -> Job:
    env = {**imports.keras_environment(), **filesystems.plugin_environment([run.place.uri]), **shape.env}
    # Or each replica, and each restart of one, would list a set of features in an order of its own.
    env["PYTHONHASHSEED"] = {**os.environ, **settings.env}.get("PYTHONHASHSEED") or "0"
    if number > 1:
        env[NUMBER_VARIABLE] = str(number)
    key = run.submission(number).key
    return replace(shape, key=key, module="tfx_flock.replica", argument=run.invocation.place.uri, env=env)


@dataclass(frozen=True)
class Work:
    """What an executor can learn of its own kind of job from the state directory."""

    relay: Callable[[Run], None]
    """Prints what is new."""
    progress: Callable[[Run], int]
    """A count that grows whenever work is saved."""
    is_overspent: Callable[[Run], bool]
    """Whether the money had run out before the latest job."""


class Jobs:
    """The owner of a run's jobs. All share the run's folder, so each resumes where the last has stopped."""

    def __init__(self, step: Step, run: Run, settings: BackendSettings, shape: Job, work: Work) -> None:
        self._step, self.run, self._shape, self._work = step, run, shape, work
        self._choices, self._timeout = fallbacks.choices(settings), settings.timeout
        self._deadline = time.monotonic() + settings.timeout
        self._history: list[notes.Lost] = []
        self._current: Submission
        self.name: str | None
        self._use(run.submission(1), 0)

    def take_over(self, has_outputs: Callable[[], bool]) -> bool:
        """Goes on from where an earlier executor was killed. Returns False if this run is not worth it."""
        submissions, first = self.run.submissions(), self.run.submitted.read()
        if not (first and (latest := submissions[-1].submitted.read())):
            return False
        self._history = [lost for each in submissions if (lost := each.lost.read())]
        self._deadline -= max(0.0, time.time() - first.time)
        self._use(submissions[-1], latest.choice if latest.choice < len(self._choices) else 0)
        self.name = self._backend.find(self._current.key)
        if self.run.signals().is_aborted or not self._backend.capacity().is_remote:
            return False
        has_time = time.monotonic() < self._deadline
        if self._is_lost:
            return has_time
        if not self.name:
            if has_time and self._history:  # It may yet show in a listing, so its key is not used again.
                self._note_loss(
                    Status(JobState.FAILED, "it was never created, or has been deleted", cause=Cause.INTERRUPTED), False
                )
            return self._is_lost
        status = self._backend.status(self.name)
        if status.state is JobState.SUCCEEDED:
            return has_outputs()
        return not status.state.is_final or (has_time and status.cause is not Cause.PERMANENT)

    def record(self) -> None:
        """Notes the current job, which must come before its creation."""
        step, machines = self._step, self._backend.machines(self._shape)
        address, price = backends.address_of(self._settings), self._settings.hourly_cost(machines)
        here = (socket.gethostname(), os.getpid())
        self._current.submitted.write(
            notes.Submitted(step.kind, step.title, address, *here, machines, price, self._choice, self._timeout)
        )

    def see_through(self) -> None:
        """Returns once a job has written the outputs. Raises JobError with the cause."""
        while True:
            if not self._is_lost:
                status, has_run, patience = self._run_current()
                signals = self.run.within(patience).signals()
                self._work.relay(self.run)
                self._step.say(f"job {status.state.value}")
                if _has_result(signals):
                    return
                if signals.is_aborted or status.cause is Cause.PERMANENT:
                    raise failures.explain(self._step.node, self.run, self.name, status, self._history)
                self._note_loss(status, has_run)
            decision = self._decide()
            self._see_out()
            if not self._pause(decision.pause * self._backend.poll_seconds):
                return
            self._use(self.run.submission(self._current.number + 1), decision.choice)
            self.record()
            fallback = f", with fallbacks[{decision.choice - 1}]" if decision.choice else ""
            self._step.say(f"{self._history[-1]}; submitting job {self._current.number}{fallback}")

    def close(self, outcome: notes.JobOutcome, error: str | None = None) -> None:
        """Ends the current job, whatever its state, and the run with it."""
        run, key = self.run, self._current.key
        if outcome != "succeeded":
            run = run.within(_LAST_WORDS_SECONDS)
            with contextlib.suppress(OSError):
                if not self.name and not run.submitted.read():
                    return
            # First, as this process may have only seconds left. It also stops a job that no listing shows yet.
            with contextlib.suppress(OSError):
                run.signal(Signal.STOPPED)
        try:
            self._cancel()
            self._cancel_unlisted()
        except Exception as refusal:
            self._step.say(f"WARNING: could not cancel the job {self.name or key}, which may still run: {refusal}")
        try:
            run.closed.write(notes.Closed(outcome, self.name, error))
        except OSError as refusal:
            self._step.say(f"WARNING: could not record how the job ended: {refusal}")

    @property
    def _is_lost(self) -> bool:
        return len(self._history) >= self._current.number

    def _use(self, submission: Submission, choice: int) -> None:
        settings = self._choices[choice]
        for lost in (lost for lost in self._history if lost.choice == choice):
            settings = replace(settings, **lost.amendments)  # type: ignore[arg-type]
        if submission.number > 1:  # The service enforces it if this process is killed.
            settings = replace(settings, timeout=max(1.0, self._deadline - time.monotonic()))
        self._backend, self._settings, self._choice = backends.connect(settings), settings, choice
        self._current, self.name = submission, None

    def _run_current(self) -> tuple[Status, bool, float]:
        """Returns how it has ended, whether it was seen to run, and how long the store is still worth waiting for."""
        verb = "reattached to" if self.name else "submitted"
        if self.name:
            self.run.reattached.write(notes.Reattached(self.name))
        try:
            # Submitting an existing job again only makes what an interrupted executor left unmade.
            self.name = self._backend.submit(job_for(self.run, self._shape, self._settings, self._current.number))
        except NoQuota as error:
            return Status(JobState.FAILED, str(error), cause=Cause.WAITED_OUT), False, OUTAGE_SECONDS
        self._step.say(f"{verb} job {self.name}; logs in {self.run.logs}")
        if link := self._backend.link(self.name):
            self._step.say(link)
        looks, wait = Backoff(self.run.place, EXPECTANT_SECONDS), self._settings.fallback_after
        follower = Follower(self._deadline - time.monotonic(), self._backend.poll_seconds, looks, time.monotonic, wait)
        return self._follow(self.name, follower), follower.has_run, follower.patience

    def _follow(self, name: str, follower: Follower) -> Status:
        backend, run, relays = self._backend, self.run, Backoff(self.run.place, _RELAY_SECONDS)
        while True:
            match follower.decide():
                case Next.ASK_BACKEND:
                    if follower.on_status(status := backend.status(name)):
                        self._step.say(f"job {status}")
                    if seconds := follower.take_queued_seconds():
                        self._add_time_in_queue(seconds)
                case Next.READ_SIGNALS:
                    with contextlib.suppress(Unavailable):
                        follower.on_signals(run.within(0).signals())
                    if relays.take():
                        self._work.relay(run.within(0))
                case Next.WAIT:
                    time.sleep(min(backend.poll_seconds, 0.2))
                case Next.ENDED:
                    return status
                case Next.FALL_BACK:
                    waited = f"it lacked machines for fallback_after={self._settings.fallback_after:g} s ({status})"
                    return Status(JobState.FAILED, waited, cause=Cause.WAITED_OUT)
                case Next.ABORT:
                    raise failures.explain(self._step.node, run, name, None, self._history)
                case Next.TIME_OUT:
                    raise JobError(
                        f"The job {name} was still {status} after {self._timeout:g} s, "
                        "and was cancelled. Raise the backend's `timeout` to allow more."
                    )

    def _add_time_in_queue(self, seconds: float) -> None:
        with contextlib.suppress(OSError):
            note = self.run.within(BRIEF_SECONDS).submission(self._current.number).queued
            note.write(notes.Duration(seconds + (note.read() or notes.Duration(0)).seconds))

    def _note_loss(self, status: Status, has_run: bool) -> None:
        progress = self._work.progress(self.run)
        has_advanced = progress > max((lost.progress for lost in self._history), default=0)
        had_machines = has_advanced or (self.name and (has_run or status.cause is Cause.INTERRUPTED))
        until = (status.ended_at or time.time()) if had_machines else 0.0
        lost = notes.Lost(self.name, self._choice, status.cause, str(status), progress, until, status.amendments)
        self._current.lost.write(lost)
        self._history.append(lost)

    def _decide(self) -> resubmission.Submit:
        decision = resubmission.decide(self._history, len(self._choices))
        if self._history[-1].billed_until and self._work.is_overspent(self.run):
            decision = resubmission.GiveUp("Search(max_cost=...) was spent before that job, which was only to publish.")
        if isinstance(decision, resubmission.GiveUp):
            raise failures.gave_up(self._step.node, self.run, self._history, decision.reason)
        return decision

    def _cancel(self) -> None:
        # An interrupted or refused `submit` may have made a job without returning its name.
        if name := self.name or self._backend.find(self._current.key):
            self.name = name
            self._backend.cancel(name)

    def _cancel_unlisted(self) -> None:
        """A job that a lagging listing has hidden would wait for its machines, only to hear that it was replaced."""
        for number, lost in enumerate(self._history, 1):
            if lost.job is None and lost.cause is Cause.INTERRUPTED and lost.choice < len(self._choices):
                backend = backends.connect(self._choices[lost.choice])
                if name := backend.find(self.run.submission(number).key):
                    backend.cancel(name)

    def _see_out(self) -> None:
        """Returns once the current job is over. Any part of it that the service has lost sight of is told to end."""
        self._cancel()
        deadline = time.monotonic() + _ENDING_SECONDS
        while self.name and not self._backend.status(self.name).state.is_final:
            if time.monotonic() > deadline:
                raise JobError(
                    f"The job {self.name} had not ended {_ENDING_SECONDS:g} s after it was cancelled, "
                    "so no other was started. End it by hand, and retry the step."
                )
            time.sleep(self._backend.poll_seconds)
        self.run.signal(Replaced(self._current.number))

    def _pause(self, seconds: float) -> bool:
        """Returns whether another job is still needed, as one that is being cancelled can yet succeed."""
        until = time.monotonic() + seconds
        while not _has_result(signals := self.run.signals()):
            if signals.is_aborted:
                raise failures.explain(self._step.node, self.run, self.name, None, self._history)
            if (now := time.monotonic()) >= self._deadline:
                reason = f"The backend's `timeout` of {self._timeout:g} s leaves no time for another job."
                raise failures.gave_up(self._step.node, self.run, self._history, reason)
            if now >= until:
                return True
            time.sleep(min(until - now, EXPECTANT_SECONDS))
        return False


def _has_result(signals: Signals) -> bool:
    """Once the outputs are written, a replica that is lost on its way out changes nothing."""
    return Signal.FINISHED in signals or (signals.has_model and not signals.is_aborted)
