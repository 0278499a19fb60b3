"""Whether a step submits another job when one is lost, and with which settings. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tfx_flock.storage.notes import Cause, Lost

MAX_JOBS_WITHOUT_PROGRESS = 4
"""In a row. Each fallback allows one more."""
_POLLS_IN_FIRST_PAUSE = 3


@dataclass(frozen=True)
class Submit:
    """The decision to submit another job."""

    choice: int
    pause: int = 0
    """How long to wait first, in the intervals at which the backend is polled."""


@dataclass(frozen=True)
class GiveUp:
    """The decision to fail the step."""

    reason: str


def decide(history: Sequence[Lost], choices: int) -> Submit | GiveUp:
    """`history` has all of the run's jobs, oldest first. `choices` counts the backend's settings and its fallbacks."""
    last, fruitless = history[-1], _since_progress(history)
    exhausted = {job.choice for job in (*fruitless, last) if job.cause is Cause.WAITED_OUT}
    first = last.choice + (last.cause is not Cause.INTERRUPTED)
    in_turn = [(first + offset) % choices for offset in range(choices)]
    usable = [choice for choice in in_turn if choice not in exhausted]
    if not usable:
        return GiveUp("There is no other capacity to try. The backend's `fallbacks` can name more.")
    if len(fruitless) >= MAX_JOBS_WITHOUT_PROGRESS + choices - 1:
        return GiveUp(f"That is {len(fruitless)} jobs in a row that have saved no work, so no other is submitted.")
    if fruitless and usable[0] <= last.choice:
        return Submit(usable[0], _POLLS_IN_FIRST_PAUSE * 2 ** min(len(fruitless) - 1, 4))
    return Submit(usable[0])


def _since_progress(history: Sequence[Lost]) -> list[Lost]:
    fruitless: list[Lost] = []
    furthest = 0
    for job in history:
        fruitless = [] if job.progress > furthest else [*fruitless, job]
        furthest = max(furthest, job.progress)
    return fruitless
