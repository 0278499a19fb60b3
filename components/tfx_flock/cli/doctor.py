"""`tfx-flock doctor`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from tfx_flock.cli.arguments import json_or_file
from tfx_flock.cli.output import harmless


def register(add: Callable[..., ArgumentParser]) -> None:
    parser = add("doctor", help="check a backend and a pipeline root, with one small job")
    parser.add_argument("root", help="the pipeline root")
    parser.add_argument(
        "--backend", required=True, metavar="JSON", help="a backend's to_json(), a file that holds it, or `local`"
    )
    parser.add_argument("--timeout", type=float, default=1200.0, metavar="SECONDS", help="default: %(default)g")
    parser.add_argument("--json", action="store_true", help="print JSON, with no secrets")
    parser.set_defaults(run=_doctor)


def _doctor(arguments: Namespace) -> int:
    from tfx_flock.backends import table as backends
    from tfx_flock.diagnosis.doctor import doctor

    found = doctor(backends.parse(_json_of(arguments.backend.strip())), arguments.root, timeout=arguments.timeout)
    print(found.to_json() if arguments.json else harmless(str(found)))
    return int(not found.ok)


def _json_of(given: str) -> str:
    example = (
        "what Vertex(...).to_json() returns, "
        """such as '{"backend": "vertex", "project": "P", "region": "us-central1", "image": "I"}'"""
    )
    return '{"backend": "local"}' if given.lower() == "local" else json_or_file("--backend", given, example)
