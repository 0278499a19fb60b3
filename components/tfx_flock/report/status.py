"""Where a step stands, from its state directory alone."""

from __future__ import annotations

import socket
import time
from dataclasses import dataclass
from datetime import datetime

import psutil

from tfx_flock.report import cost, states, summary
from tfx_flock.report.cost import Cost
from tfx_flock.search.ledger import Ledger
from tfx_flock.storage.run import Run, State
from tfx_flock.storage.signals import Signal


@dataclass(frozen=True)
class Training:
    """The progress of a Trainer."""

    epoch: int
    epochs: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class StepStatus:
    """What `tfx-flock status --json` prints for one step."""

    title: str
    kind: str
    backend: str | None
    state: str
    directory: str
    error: str | None
    search: summary.Summary | None
    training: Training | None
    began: str | None
    ended: str | None
    """Both as in ISO 8601."""
    cost: Cost | None
    lost_jobs: list[str]
    """How each job has ended that was lost with no failure on record."""


def describe(state: State, ledger: Ledger | None = None) -> StepStatus:
    run, ledger = next(reversed(state.runs()), None), ledger or states.read(state)
    job, epoch = (run.submitted.read(), run.latest_epoch.read()) if run else (None, None)
    weights = run.final_weights.read() if run and epoch else None
    epoch = weights.restored if weights and weights.restored else epoch
    submissions = run.submissions() if run else []
    latest = submissions[-1].submitted.read() if submissions else None
    outcome = state_of(run) if run else "unknown"
    search = summary.summarise(ledger, time.time()) if ledger else None
    if search and outcome != "running":
        counts = search.trials
        counts["waiting"], counts["running"] = counts["waiting"] + counts["running"], 0
        search.busy_workers, search.seconds_left = 0, None
    return StepStatus(
        title=job.title if job else state.place.name,
        kind=job.kind if job else "tuner",
        backend=str(latest.backend["backend"]) if latest else None,
        state=outcome,
        directory=str(state),
        error=_error(run) if run and outcome == "failed" else None,
        search=search,
        training=Training(epoch.done, epoch.total, epoch.logs) if epoch else None,
        began=_moment(job.time) if job else None,
        ended=_moment(cost.ended_at(run)) if run and outcome != "running" else None,
        cost=cost.of(run, ledger, outcome == "running") if run else None,
        lost_jobs=[str(lost) for each in submissions if (lost := each.lost.read())],
    )


def _moment(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds") if seconds else None


def state_of(run: Run) -> str:
    """`running`, `succeeded`, `failed`, `cancelled`, or `abandoned` where its executor was killed."""
    if closed := run.closed.read():
        return closed.outcome
    signals, job = run.signals(), run.submitted.read()
    if Signal.FINISHED in signals:
        return "succeeded"
    if Signal.CANCELLED in signals:
        return "cancelled"
    if signals.failures:
        return "failed"
    # A job on a cluster outlives its executor, and a local one does not.
    is_here = job and job.backend["backend"] == "local" and job.host == socket.gethostname()
    return "abandoned" if job and is_here and not psutil.pid_exists(job.pid) else "running"


def _error(run: Run) -> str | None:
    if failure := run.first_failure():
        return f"{failure.name}: {failure.message}"
    closed = run.closed.read()
    return closed.error if closed else None
