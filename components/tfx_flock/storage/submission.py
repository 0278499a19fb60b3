"""The notes on one of a run's jobs. A run has several if its executor has had to submit again."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from tfx_flock.storage import notes
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Note

NUMBER_VARIABLE = "TFX_FLOCK_JOB"
"""Tells a replica which of its run's jobs it belongs to. The first job's have none."""
LATER_JOBS = "jobs"


@dataclass(frozen=True)
class Submission:
    """One job of a run."""

    run: Location
    number: int
    """Counted from 1."""

    @property
    def place(self) -> Location:
        return self.run if self.number == 1 else self.run / LATER_JOBS / f"{self.number:04d}"

    @property
    def key(self) -> str:
        """The label by which its backend finds it."""
        return hashlib.sha256(self.place.uri.encode()).hexdigest()[:24]

    @property
    def submitted(self) -> Note[notes.Submitted]:
        """Written before the job is created."""
        return Note(self.place / "job.json", notes.Submitted)

    @property
    def queued(self) -> Note[notes.Duration]:
        """How long the job has waited without machines."""
        return Note(self.place / "queued.json", notes.Duration)

    @property
    def lost(self) -> Note[notes.Lost]:
        return Note(self.place / "lost.json", notes.Lost)
