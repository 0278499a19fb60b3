"""`tfx-flock stop --trial` and `tfx-flock extend`, which change a running search and wait for its journal to agree."""

from __future__ import annotations

import time
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, get_args

from tfx_flock.cli.output import show
from tfx_flock.errors import ConfigError, DataError
from tfx_flock.storage.signals import Extend, Limit, StopTrial

if TYPE_CHECKING:
    from tfx_flock.search.ledger import Ledger
    from tfx_flock.storage.run import Run

_ANSWER_SECONDS = 60
_MAX_COUNT = 10**9
_FLAGS = {"max_trials": "--trials", "budget": "--budget", "timeout": "--timeout"}


def count(text: str) -> int:
    if not (text.strip().isdecimal() and 0 < int(text) <= _MAX_COUNT):
        raise ArgumentTypeError(f"{text!r} must be the new total, as a whole number from 1 to {_MAX_COUNT:,}")
    return int(text)


def is_same_trial(trial: str, typed: str) -> bool:
    """`3` stands for `0003`."""
    return bool(typed.strip()) and trial.lstrip("0") == typed.strip().lstrip("0")


def stop_trial(arguments: Namespace) -> int:
    run, ledger = _running_search(arguments.path)
    trial = next((each for each in ledger.trials.values() if is_same_trial(each.id, arguments.trial)), None)
    if trial is None or trial.result:
        problem = "it has ended already" if trial else "the search has no such trial"
        running = ", ".join(each.id for each in ledger.leases.values() if not each.repeats) or "none"
        raise DataError(f"--trial {arguments.trial}: {problem}. Running now: {running}.")
    run.signal(StopTrial(trial.id))
    now = _once_answered(run, lambda ledger: bool(ledger[trial.id].must_stop or ledger[trial.id].result))[trial.id]
    if not now.must_stop:
        raise DataError(f"Trial {trial.id} ended by itself before it could be stopped.")
    return show(arguments, {"stopped_trial": trial.id}, f"Trial {trial.id} is stopped. The search goes on.")


def extend(arguments: Namespace) -> int:
    wanted = [Extend(limit, value) for limit in get_args(Limit) if (value := getattr(arguments, limit))]
    if not wanted:
        raise ConfigError(f"Say what to raise, with any of {', '.join(_FLAGS.values())}.")
    run, ledger = _running_search(arguments.path)
    for command in wanted:
        _check(command, run, ledger)
    for command in wanted:
        run.signal(command)
    lowered = " max_trials stays as it is if the tuner's own code has lowered it." if arguments.max_trials else ""
    _once_answered(run, lambda now: all((now.limit(each.limit) or 0) >= each.value for each in wanted), lowered)
    lines = [f"{each.limit} is now {each.value}, and was {ledger.limit(each.limit):g}." for each in wanted]
    return show(arguments, {each.limit: each.value for each in wanted}, "\n".join(lines))


def _check(command: Extend, run: Run, ledger: Ledger) -> None:
    typed, present = f"{_FLAGS[command.limit]} {command.value}", ledger.limit(command.limit)
    if not present:
        others = [_FLAGS[limit] for limit in get_args(Limit) if ledger.limit(limit)]
        advice = f"Use {' or '.join(others)}." if others else "It runs until its tuner has nothing left to try."
        raise ConfigError(f"{typed}: this search has no {command.limit} to raise. {advice}")
    if command.value < present:
        raise ConfigError(
            f"{typed}: {command.limit} is {present:g}, and can only be raised. "
            "Give the new total, or end the search with `tfx-flock stop`."
        )
    job = run.submitted.read()
    if command.limit == "timeout" and job and job.timeout:
        longest = job.time + job.timeout - ledger.run_started
        if command.value >= longest:
            raise ConfigError(
                f"{typed}: the backend's own timeout would cancel the job after {longest:.0f} s of searching, "
                "with no outputs. Give less than that."
            )


def _running_search(path: str) -> tuple[Run, Ledger]:
    from tfx_flock.report import states, status

    running = []
    for state in states.find(path):
        for run in state.runs()[-1:]:
            ledger = states.read(state) if status.state_of(run) == "running" else None
            if ledger and ledger.opened.run == run.name and not ledger.ended:
                running.append((run, ledger))
    if not running:
        raise DataError(f"No search is running trials under {path}. `tfx-flock status` shows where each step stands.")
    if len(running) > 1:
        places = "".join(f"\n  {run.state}" for run, _ in running)
        raise ConfigError(f"{len(running)} searches are running under {path}. Give one of these instead:{places}")
    return running[0]


def _once_answered(run: Run, is_answered: Callable[[Ledger], bool], hint: str = "") -> Ledger:
    from tfx_flock.report import status
    from tfx_flock.search import journal
    from tfx_flock.search.ledger import Ledger
    from tfx_flock.storage.polling import Backoff

    reader, looks = journal.Reader(run.state.journal), Backoff(run.place, 2.0)
    deadline = time.monotonic() + _ANSWER_SECONDS
    while True:
        is_running = status.state_of(run) == "running"  # First, so that the journal is whole if it is not.
        if is_answered(ledger := Ledger(reader.read().events)):
            return ledger
        if ledger.ended or not is_running:
            raise DataError("The search ended before it had heard of this.")
        if time.monotonic() > deadline:
            raise DataError(
                f"The search has not taken this up within {_ANSWER_SECONDS} s. "
                f"If its job is being replaced, it will once that is back.{hint}"
            )
        looks.sleep()
