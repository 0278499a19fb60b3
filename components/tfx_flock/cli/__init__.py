"""The `tfx-flock` command. Each subcommand imports only what it needs, so that all start quickly."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from tfx_flock.cli import clusters, doctor, files, logs, rehearse, steps
from tfx_flock.errors import FlockError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tfx-flock", description="Tools for tfx-flock's Tuner and Trainer.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for group in (steps, logs, rehearse, doctor, clusters, files):
        group.register(commands.add_parser)
    arguments = parser.parse_args(argv)
    try:
        status = int(arguments.run(arguments))
        sys.stdout.flush()
    except BrokenPipeError:  # As in `tfx-flock logs | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (FlockError, OSError) as error:
        print(f"tfx-flock: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
