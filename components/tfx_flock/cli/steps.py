"""`tfx-flock status`, `report`, `stop`, `extend` and `cancel`."""

from __future__ import annotations

import json
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING

from tfx_flock.cli import steering
from tfx_flock.cli.output import show
from tfx_flock.errors import ConfigError, DataError

if TYPE_CHECKING:
    from tfx_flock.report.status import StepStatus
    from tfx_flock.storage.run import Run

_EXECUTOR_SECONDS = 10
_PUBLISHING_SECONDS = 60


def register(add: Callable[..., ArgumentParser]) -> None:
    status = add("status", help="show where each step stands")
    report = add("report", help="draw report.html for the latest search, or lay several searches over each other")
    stop = add("stop", help="end every running search now, and publish its best so far")
    extend = add("extend", help="raise a running search's trials, budget or time")
    cancel = add("cancel", help="end every running step, with no outputs")
    for parser, run in {
        status: _status,
        report: _report,
        stop: _stop,
        extend: steering.extend,
        cancel: _cancel,
    }.items():
        parser.add_argument("path", help="a state directory, a pipeline root or a tuner_results artifact")
        parser.add_argument("--json", action="store_true", help="print JSON")
        parser.set_defaults(run=run)
    report.add_argument("others", nargs="*", metavar="path", help="searches to compare it with")
    report.add_argument("--output", "-o", help="the file to write (default: report.html)")
    stop.add_argument("--trial", metavar="ID", help="stop only this trial, and let the search go on")
    extend.add_argument("--trials", type=steering.count, dest="max_trials", metavar="N", help="the new max_trials")
    extend.add_argument("--budget", type=steering.count, metavar="N", help="the new Search(budget=...)")
    extend.add_argument("--timeout", type=steering.count, metavar="SECONDS", help="the new Search(timeout=...)")


def _status(arguments: Namespace) -> int:
    from tfx_flock.report import states, status

    steps = [status.describe(state) for state in states.find(arguments.path)]
    return show(arguments, steps, "\n\n".join(map(_paragraph, steps)))


def _paragraph(step: StepStatus) -> str:
    lines = [f"{step.title}: {step.state}" + (f" ({step.backend})" if step.backend else "")]
    if step.began:
        lines.append(f"began {step.began}" + (f", ended {step.ended}" if step.ended else ""))
    if step.cost:
        lines.append(str(step.cost))
    if step.lost_jobs:
        lines.append(f"jobs lost: {len(step.lost_jobs)}; the last: {step.lost_jobs[-1]}")
    if search := step.search:
        lines.append(str(search))
        if best := search.best:
            lines.append(f"best trial {best.trial_id}: {json.dumps(best.values, ensure_ascii=False)}")
    if training := step.training:
        values = " ".join(f"{name}={value:.4g}" for name, value in training.metrics.items())
        lines.append(f"epoch {training.epoch}/{training.epochs} {values}")
    return "\n  ".join([*lines, *(step.error or "").splitlines(), step.directory])


def _report(arguments: Namespace) -> int:
    from tfx_flock.report import comparison, page, sources
    from tfx_flock.storage.location import BRIEF_SECONDS, Location

    paths = [arguments.path, *arguments.others]
    if len(paths) > comparison.MAX_SEARCHES:
        raise ConfigError(f"That is {len(paths)} searches, and one page can tell {comparison.MAX_SEARCHES} apart.")
    searches, output = list(map(sources.search, paths)), Location.of(arguments.output or ".", BRIEF_SECONDS)
    if output.is_directory():
        output /= "report.html"
        if output.name in output.parent.names() and b"<title>Search report</title>" not in output.read():
            raise ConfigError(f"{output} exists, and is not a search's report. Name a file with --output.")
    output.write((comparison.render(searches, paths) if arguments.others else page.render(searches[0])).encode())
    return show(arguments, {"report": output.uri}, output.uri)


def _stop(arguments: Namespace) -> int:
    from tfx_flock.report import states, status
    from tfx_flock.storage.polling import Backoff
    from tfx_flock.storage.signals import Signal

    if arguments.trial is not None:
        return steering.stop_trial(arguments)
    steps = {state: status.describe(state) for state in states.find(arguments.path)}
    running = {state: step for state, step in steps.items() if step.state == "running" and step.kind == "tuner"}
    for step in running.values():
        if not (step.search and step.search.can_stop):
            raise DataError(f"{step.title} has no completed trial to publish yet. Wait, or use `tfx-flock cancel`.")
    runs, deadline = [state.runs()[-1] for state in running], time.monotonic() + _PUBLISHING_SECONDS
    for run in runs:
        run.signal(Signal.WRAP_UP)
    for run in runs:
        looks = Backoff(run.place, 2.0)
        while status.state_of(run) == "running" and time.monotonic() < deadline:
            looks.sleep()
    now = [status.describe(state) for state in running]
    show(arguments, {"stopped": now}, "\n\n".join(map(_paragraph, now)) or "No search is running.")
    return int(any(step.state not in ("running", "succeeded") for step in now))


def _cancel(arguments: Namespace) -> int:
    from tfx_flock.report import states, status
    from tfx_flock.storage.polling import Backoff
    from tfx_flock.storage.signals import Signal

    runs = [run for state in states.find(arguments.path) for run in state.runs() if status.state_of(run) == "running"]
    for run in runs:
        run.signal(Signal.CANCELLED)
    deadline = time.monotonic() + _EXECUTOR_SECONDS
    for run in runs:
        looks = Backoff(run.place, 1.0)
        while not run.closed.read() and time.monotonic() < deadline:
            looks.sleep()
        if not run.closed.read():
            _cancel_without_executor(run)
    cancelled = [str(run.state) for run in runs]
    return show(
        arguments, {"cancelled": cancelled}, "\n".join(f"Cancelled {uri}" for uri in cancelled) or "Nothing is running."
    )


def _cancel_without_executor(run: Run) -> None:
    """Running replicas see the signal by themselves, but a job that is still queued does not."""
    from tfx_flock.backends import table as backends
    from tfx_flock.storage.notes import Closed

    latest = run.submissions()[-1]
    job = latest.submitted.read()
    backend = backends.connect(backends.parse(json.dumps(job.backend))) if job else None
    name = backend.find(latest.key) if backend else None
    if backend and name:
        backend.cancel(name)
    run.closed.write(Closed("cancelled", name))
