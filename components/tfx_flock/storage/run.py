"""Every path in a state directory. docs/architecture.md has the same as a table."""

from __future__ import annotations

import contextlib
import hashlib
import re
import secrets
from dataclasses import dataclass

from tfx_flock.storage import notes, signals
from tfx_flock.storage.invocation import Invocation
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Note
from tfx_flock.storage.signals import Fact, Failed, Signals
from tfx_flock.storage.submission import LATER_JOBS, Submission

STATE_FOLDER = ".flock"
POINTER = "state_directory.json"
_MAX_FAILURE_CHARACTERS = 50_000


def pointer_in(folder: Location) -> Note[notes.Pointer]:
    return Note(folder / POINTER, notes.Pointer)


@dataclass(frozen=True)
class State:
    """What outlasts a run: a search's record, and a folder for each try of the step."""

    place: Location

    def __str__(self) -> str:
        return self.place.uri

    @property
    def journal(self) -> Location:
        return self.place / "journal"

    @property
    def trial_files(self) -> Location:
        return self.place / "checkpoints"

    def recovery(self, lineage: str) -> Location:
        """The checkpoints of a Trainer step, which outlast its retries."""
        return self.place / "recovery" / lineage

    def told(self, listener: str) -> Location:
        """The note on what a listener has been told."""
        return self.place / "listeners" / f"{listener}.json"

    def runs(self) -> list[Run]:
        """Oldest first."""
        names = (self.place / "runs").names()
        return [Run(self.place / "runs" / name) for name in names if re.fullmatch(r"\d{4,}-[0-9a-f]+-[0-9a-f]+", name)]

    def new_run(self, execution: str) -> Run:
        number = 1 + max((int(run.name.partition("-")[0]) for run in self.runs()), default=0)
        return Run(self.place / "runs" / f"{number:04d}-{execution}-{secrets.token_hex(4)}")

    def is_in_use(self, names: list[str]) -> bool:
        """`names` is a listing of this folder, which spares most folders any further request."""
        return bool(("runs" in names and self.runs()) or ("journal" in names and claims_of(self.journal).names()))


def claims_of(journal: Location) -> Location:
    return journal / "claims"


@dataclass(frozen=True)
class Run:
    """The folder of one try of a step, through which its executor and the replicas of its jobs talk."""

    place: Location

    @property
    def name(self) -> str:
        return self.place.name

    @property
    def execution(self) -> str:
        return self.name.split("-")[1]

    @property
    def key(self) -> str:
        return self.submission(1).key

    @property
    def state(self) -> State:
        return State(self.place.parent.parent)

    def within(self, seconds: float) -> Run:
        return Run(self.place.within(seconds))

    @property
    def invocation(self) -> Note[Invocation]:
        return Note(self.place / "invocation.json", Invocation)

    @property
    def submitted(self) -> Note[notes.Submitted]:
        """The note on its first job."""
        return self.submission(1).submitted

    def submission(self, number: int) -> Submission:
        return Submission(self.place, number)

    def submissions(self) -> list[Submission]:
        """Oldest first. There is always a first, whose notes may be missing."""
        later = [self.submission(int(name)) for name in (self.place / LATER_JOBS).names() if name.isdecimal()]
        if later and not later[-1].submitted.read():  # On a disk, the folder is made before the note.
            later.pop()
        return [self.submission(1), *later]

    @property
    def executor_heartbeat(self) -> Note[notes.Timed]:
        return Note(self.place / "executor.json", notes.Timed)

    @property
    def reattached(self) -> Note[notes.Reattached]:
        return Note(self.place / "reattached.json", notes.Reattached)

    def trained(self, generation: int) -> Note[notes.Duration]:
        return Note(self.place / "trained" / f"{generation}.json", notes.Duration)

    def seconds_trained(self) -> float:
        found = (self.trained(int(name)).read() for name in _stems(self.place / "trained") if name.isdigit())
        return sum(each.seconds for each in found if each)

    @property
    def closed(self) -> Note[notes.Closed]:
        return Note(self.place / "closed.json", notes.Closed)

    @property
    def search_result(self) -> Note[notes.SearchResult]:
        return Note(self.place / "result.json", notes.SearchResult)

    @property
    def latest_epoch(self) -> Note[notes.Epoch]:
        return Note(self.place / "progress.json", notes.Epoch)

    @property
    def final_weights(self) -> Note[notes.Trained]:
        return Note(self.place / "weights.json", notes.Trained)

    def curve_part(self, number: int) -> Note[notes.CurvePart]:
        """They are numbered from 0, with no gaps."""
        return Note(self.place / "curves" / f"{number}.json", notes.CurvePart)

    def count_curve_parts(self) -> int:
        return sum(name.isdecimal() for name in _stems(self.place / "curves"))

    @property
    def checkpoints(self) -> Location:
        """The weights that the evaluator has yet to score."""
        return self.place / "checkpoints"

    @property
    def logs(self) -> Location:
        return self.place / "logs"

    def log(self, process: str) -> Location:
        return self.logs / f"{process}.log"

    def logged_processes(self) -> list[str]:
        return [name.removesuffix(".log") for name in self.logs.names()]

    def gang(self, name: str | None = None) -> Location:
        """A training job's, or that of the workers that train one trial together."""
        return self.place / "group" if name is None else self.place / "groups" / name

    def evaluation(self, checkpoint: str) -> Note[notes.Evaluation]:
        return Note(self.place / "evaluations" / f"{checkpoint}.json", notes.Evaluation)

    def evaluated_checkpoints(self) -> list[str]:
        return _stems(self.place / "evaluations")

    def activity(self, process: str) -> Note[notes.Activity]:
        return Note(self.place / "activity" / f"{process}.json", notes.Activity)

    def first_step(self, generation: int, rank: int) -> Location:
        """The note by which two of PyTorch's workers see whether they train one model."""
        return self.place / "first-steps" / f"{generation}.{rank}.json"

    def announcement(self, name: str) -> Note[notes.Announcement]:
        return Note(self.place / "notices" / f"{name}.json", notes.Announcement)

    def announcements(self) -> list[str]:
        return _stems(self.place / "notices")

    def announce(self, name: str, text: str) -> None:
        """Has the executor print `text`, once for each name."""
        self.announcement(name).write(notes.Announcement(text))

    def say(self, text: str) -> None:
        """Has the executor print `text` once. A line is not worth the job."""
        with contextlib.suppress(OSError):
            print(text, flush=True)
        with contextlib.suppress(OSError):
            self.announce(hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16], text)

    def signal(self, fact: Fact) -> None:
        Note(self._signal_file(fact), notes.Timed).write(notes.Timed())

    def time_of(self, fact: Fact) -> float | None:
        found = Note(self._signal_file(fact), notes.Timed).read()
        return found.time if found else None

    def signals(self) -> Signals:
        return Signals(filter(None, map(signals.parse, _stems(self.place / "signals"))))

    def fail(self, process: str, message: str, log: str | None = None, is_refusal: bool = False) -> None:
        failure = notes.Failure(process, message[-_MAX_FAILURE_CHARACTERS:], log, is_refusal)
        self._failure(Failed(process)).write(failure)

    def first_failure(self) -> notes.Failure | None:
        """The earliest, since later ones tend to be its consequences."""
        failures = (self._failure(failed).read() for failed in self.signals().failures)
        return min(filter(None, failures), key=lambda failure: failure.time, default=None)

    def _failure(self, failed: Failed) -> Note[notes.Failure]:
        return Note(self._signal_file(failed), notes.Failure)

    def _signal_file(self, fact: Fact) -> Location:
        return self.place / "signals" / f"{signals.spell(fact)}.json"


def _stems(folder: Location) -> list[str]:
    return [name.removesuffix(".json") for name in folder.names()]
