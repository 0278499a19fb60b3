"""The one entry point of every replica on every backend: `python -m tfx_flock.replica INVOCATION_URI`."""

from __future__ import annotations

import importlib
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tfx_flock import cluster
from tfx_flock.errors import FlockError
from tfx_flock.jobs.job import FAILED_EXIT
from tfx_flock.processes import children
from tfx_flock.steps import imports
from tfx_flock.steps.machine import Aborted, Machine
from tfx_flock.steps.run import Run
from tfx_flock.storage import Location

_TASK_MODULES = ("tfx_flock.tuner.chief", "tfx_flock.tuner.worker", "tfx_flock.trainer.tasks")


def preload() -> None:
    imports.preload()
    for module in _TASK_MODULES:
        importlib.import_module(module)


@children.sigterm_raises()
def main(argv: list[str]) -> int:
    run = Run(Location.of(argv[0]).parent)
    if not run.place.is_local:
        imports.preload()  # Reading a bucket imports TensorFlow, and must not choose its Keras.
    invocation = run.read_invocation()
    name = "replica"
    try:
        view = cluster.current()
        name = view.name
        with tempfile.TemporaryDirectory(prefix="tfx-flock-", ignore_cleanup_errors=True) as scratch:
            _serve(Machine(run, invocation, view, Path(scratch)))
    except Aborted:
        failure = run.first_failure()
        print(f"{failure['name']} failed:\n{failure['message']}" if failure else "The job was cancelled.")
        if failure and failure["name"] != name and invocation.kind == "trainer":
            time.sleep(1)  # So that the service blames the replica that failed first.
        return FAILED_EXIT
    except Exception as error:
        traceback.print_exc()
        run.fail(name, str(error) if isinstance(error, FlockError) else traceback.format_exc())
        return FAILED_EXIT
    return 0


def _serve(machine: Machine) -> None:
    machine.look()
    if machine.is_finished:
        return
    if children.can_fork():
        preload()
    supervisor = importlib.import_module(f"tfx_flock.{machine.invocation.kind}.supervisor")
    machine.run.signal(f"arrived.{machine.cluster.name}")
    name = machine.cluster.name
    try:
        with machine.children:
            supervisor.supervise(machine)
    finally:
        machine.logs.sync(final=True)
    if machine.cluster.is_chief:
        machine.see_peers_out()
    else:
        machine.run.signal(f"left.{name}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python -m tfx_flock.replica INVOCATION_URI")
    children.run_and_exit(lambda: main(sys.argv[1:]))
