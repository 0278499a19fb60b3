"""`tfx-flock logs`."""

from __future__ import annotations

import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING

from tfx_flock.cli import output
from tfx_flock.cli.steering import is_same_trial
from tfx_flock.errors import ConfigError, DataError
from tfx_flock.runtime import logs

if TYPE_CHECKING:
    from tfx_flock.storage.location import Location
    from tfx_flock.storage.run import State

_ANCHOR_BYTES = 1024
_NEARBY_SECONDS, _BUCKET_SECONDS = 0.5, 10.0


def register(add: Callable[..., ArgumentParser]) -> None:
    parser = add("logs", help="print the logs of the latest step, or of one trial")
    parser.add_argument("path", help="a state directory or a pipeline root")
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these processes, such as chief or worker-0")
    parser.add_argument("--tail", type=int, metavar="LINES", help="only the end of each log")
    parser.add_argument("--trial", metavar="ID", help="only what this trial of the latest search has printed")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--follow", "-f", action="store_true", help="go on printing until the step has ended")
    form.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_logs)


class _Log:
    """Gives each line once. Over a size, a cluster's log is replaced by its own end."""

    def __init__(self, place: Location, trial: str | None) -> None:
        self._place, self._trial, self._is_inside = place, trial, False
        self._offset, self._anchor, self._rest = 0, b"", b""

    def fresh_lines(self, last: int | None, is_final: bool) -> list[str]:
        data = self._rest + (self._end(last) if last and not self._offset and not self._trial else self._fresh())
        end = len(data) if is_final else data.rfind(b"\n") + 1
        lines, self._rest = data[:end].decode(errors="replace").splitlines(), data[end:]
        return [line for line in lines if self._is_wanted(line)][-(last or 0) :]

    def _is_wanted(self, line: str) -> bool:
        if mark := logs.TRIAL_MARK.search(line):
            self._is_inside = is_same_trial(mark[1], self._trial or "")
        was_inside, self._is_inside = self._is_inside, self._is_inside and not line.endswith(logs.END_MARK)
        return was_inside or not self._trial

    def _end(self, lines: int) -> bytes:
        count, size = 2**14, self._place.size()
        while len(data := self._place.tail(count)) == count and data.count(b"\n") <= lines:
            count *= 8
        self._offset, self._anchor = max(size, len(data)), data[-_ANCHOR_BYTES:]
        return data

    def _fresh(self) -> bytes:
        if (size := self._place.size()) == self._offset != logs.MAX_UPLOAD_BYTES:
            return b""
        start = min(size, self._offset - len(self._anchor))
        data = self._place.read_from(start, size)
        if data.startswith(self._anchor):
            skipped = len(self._anchor)
        else:
            start, data = 0, self._place.read()
            skipped = found + len(self._anchor) if (found := data.rfind(self._anchor)) >= 0 else 0
        self._offset, self._anchor = start + len(data), data[-_ANCHOR_BYTES:]
        return data[skipped:]


def _logs(arguments: Namespace) -> int:
    from tfx_flock.report import status

    if arguments.tail is not None and arguments.tail < 1:
        raise ConfigError(f"--tail {arguments.tail}: it must be 1 or more.")
    state = _state(arguments)
    known: dict[str, _Log] = {}
    last, heading, has_told = arguments.tail, None, False
    while True:
        runs = state.runs()
        is_running = bool(runs) and status.state_of(runs[-1]) == "running"
        is_final = not (arguments.follow and is_running)
        for name, place in _places(arguments, state, is_final).items():
            known.setdefault(name, _Log(place, arguments.trial))
        texts = {name: "\n".join(log.fresh_lines(last, is_final)) for name, log in known.items()}
        if not (has_told or any(texts.values())):
            _explain_silence(arguments, state, is_running)
        if not arguments.follow:
            texts = {name: text for name, text in texts.items() if text or not arguments.trial}
            return output.show(arguments, texts, "\n\n".join(f"==> {name} <==\n{text}" for name, text in texts.items()))
        for name, text in ((name, text) for name, text in texts.items() if text):
            print(output.harmless(text if name == heading else f"==> {name} <==\n{text}"), flush=True)
            heading = name
        if is_final:
            return 0
        last, has_told = None, True
        time.sleep(_NEARBY_SECONDS if state.place.is_nearby else _BUCKET_SECONDS)


def _state(arguments: Namespace) -> State:
    from tfx_flock.report import states

    found = states.find(arguments.path)
    if not arguments.trial:
        return found[-1]
    for state in reversed(found):
        if any((job := run.submitted.read()) and job.kind == "tuner" for run in state.runs()[-1:]):
            return state
    raise DataError(f"--trial {arguments.trial}: there is no search under {arguments.path}.")


def _places(arguments: Namespace, state: State, is_final: bool) -> dict[str, Location]:
    """A trial may have run in any job of a search that was resumed."""
    runs = state.runs()[0 if arguments.trial else -1 :]
    logged = [(run, name) for run in runs for name in run.logged_processes()]
    names = list(dict.fromkeys(name for _, name in logged))
    if is_final and names and (missing := [name for name in arguments.names if name not in names]):
        raise DataError(f"There is no log for {', '.join(missing)}. There are logs for: {', '.join(names)}.")
    return {
        name if run is runs[-1] else f"{run.name}/{name}": run.log(name)
        for run, name in logged
        if name in (arguments.names or names)
    }


def _explain_silence(arguments: Namespace, state: State, is_running: bool) -> None:
    from tfx_flock.report import states

    if arguments.trial and not is_running:
        ids = [*ledger.trials, *ledger.repeats] if (ledger := states.read(state)) else []
        if not any(is_same_trial(known, arguments.trial) for known in ids):
            span = f"Its trials are {ids[0]} to {ids[-1]}." if ids else "It has none."
            raise DataError(f"--trial {arguments.trial}: the search has no such trial. {span}")
    subject = f"Trial {arguments.trial}" if arguments.trial else "The step"
    print(f"{subject} has no output{' yet' if is_running else ' in its logs'}.", file=sys.stderr, flush=True)
