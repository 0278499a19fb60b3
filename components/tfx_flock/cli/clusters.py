"""`tfx-flock cluster` and `tfx-flock exec`."""

from __future__ import annotations

import json
import os
import signal
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Callable

from tfx_flock import cluster
from tfx_flock.errors import ConfigError


def register(add: Callable[..., ArgumentParser]) -> None:
    show = add("cluster", help="print this replica's view of TF_CONFIG or CLUSTER_SPEC as JSON")
    show.set_defaults(run=_show)
    execute = add("exec", help="run a program with the normalised TF_CONFIG")
    execute.set_defaults(run=_execute)
    for parser in (show, execute):
        parser.add_argument("--evaluator", action="store_true", help="make the last worker the evaluator")
    execute.add_argument("command", nargs=REMAINDER, metavar="-- COMMAND")


def _view(arguments: Namespace) -> cluster.Cluster:
    return cluster.current().with_evaluator() if arguments.evaluator else cluster.current()


def _show(arguments: Namespace) -> int:
    print(json.dumps(_view(arguments).as_dict(), indent=2))
    return 0


def _execute(arguments: Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ConfigError("Nothing to run. Use: tfx-flock exec -- COMMAND")
    env = {name: value for name, value in os.environ.items() if name != "TF_CONFIG"}
    if config := _view(arguments).tf_config():
        env["TF_CONFIG"] = config
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        print(f"tfx-flock: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
