"""The error with which a step fails: the cause, and where to read more."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tfx_flock.backends.job import Status
from tfx_flock.errors import JobError
from tfx_flock.runtime import logs
from tfx_flock.storage.notes import Lost
from tfx_flock.storage.run import Run
from tfx_flock.storage.signals import Signal

_QUOTED_LINES, _QUOTED_JOBS = 15, 5


def explain(node: str, run: Run, job: str | None, status: Status | None, lost: Sequence[Lost]) -> JobError:
    failure = run.first_failure()
    if Signal.CANCELLED in run.signals() and not failure:
        return JobError(f"{node} was cancelled with `tfx-flock cancel`.\nLogs: {run.logs}")
    if failure:
        lines = [f"{node} failed in {failure.name}:", failure.message.rstrip()]
        log, told = run.log(failure.log or failure.name), set(failure.message.splitlines())
        untold = [line for line in logs.tail(log, 20_000).splitlines() if line not in told]
        if untold and not failure.is_refusal:
            lines += [f"The end of {log.name}:", *(line[:500] for line in untold[-_QUOTED_LINES:])]
    else:
        lines = [f"{node} ended without its outputs.", *_ends_of_logs(run)]
    if status:
        # A replica's own output repeats the failure, so the first line is enough beside it.
        lines.append(f"The job {job} {str(status).splitlines()[0] if failure else status}")
    return JobError("\n".join([*lines, *_earlier(lost), f"Logs: {run.logs}"]))


def gave_up(node: str, run: Run, lost: Sequence[Lost], why: str) -> JobError:
    """For a run whose jobs have all been lost."""
    last = f"The job {lost[-1].job or 'that was asked for'} {lost[-1].reason}"
    lines = [f"{node} ended without its outputs.", *_ends_of_logs(run), *_earlier(lost[:-1]), last, why]
    return JobError("\n".join([*lines, f"Logs: {run.logs}"]))


def _ends_of_logs(run: Run) -> Iterator[str]:
    for log in map(run.log, run.logged_processes()[:4]):
        if text := logs.tail(log, 1000):
            yield f"The end of {log.name}:\n{text}"


def _earlier(lost: Sequence[Lost]) -> list[str]:
    shown = [f"  {each}" for each in lost[-_QUOTED_JOBS:]]
    return [f"Jobs that were lost before it ({len(lost)}):", *shown] if lost else []
