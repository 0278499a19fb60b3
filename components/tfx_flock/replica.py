"""The one entry point of every replica on every backend: `python -m tfx_flock.replica INVOCATION_URI`."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from tfx_flock import cluster
from tfx_flock.backends.job import FAILED_EXIT, STARTED_LINE
from tfx_flock.errors import FlockError
from tfx_flock.frameworks.tensorflow import imports
from tfx_flock.processes import children
from tfx_flock.runtime import gpus, staging
from tfx_flock.runtime.program import PlanT
from tfx_flock.runtime.supervision import Aborted, JobReplaced, Superseded, Supervision
from tfx_flock.storage.invocation import SearchPlan
from tfx_flock.storage.location import BRIEF_SECONDS, Location
from tfx_flock.storage.run import Run
from tfx_flock.storage.stores import table
from tfx_flock.storage.stores.base import StorageError
from tfx_flock.trainer import supervisor as trainer
from tfx_flock.tuner import supervisor as tuner

_PROGRAMS = ("tfx_flock.tuner.coordination", "tfx_flock.tuner.worker", "tfx_flock.trainer.work")


def preload() -> None:
    imports.preload()
    for module in _PROGRAMS:
        importlib.import_module(module)


@children.sigterm_raises()
def main(argv: list[str]) -> int:
    run = Run(Location.of(argv[0]).parent)
    if os.environ.get(table.PLUGINS_VARIABLE) or not table.is_native(argv[0]):
        imports.preload()  # Reading through TFX imports TensorFlow, and must not choose its Keras.
    invocation = run.invocation.read()
    if invocation is None:
        raise FileNotFoundError(f"{argv[0]} does not exist. Do replicas share the step's storage?")
    name, plan = "replica", invocation.plan
    try:
        view = cluster.current()
        name = view.name
        with tempfile.TemporaryDirectory(prefix="tfx-flock-", ignore_cleanup_errors=True) as scratch:
            if isinstance(plan, SearchPlan):
                _serve(Supervision(run, invocation, plan, view, Path(scratch)), tuner.supervise)
            else:
                _serve(Supervision(run, invocation, plan, view, Path(scratch)), trainer.supervise)
    except JobReplaced:
        print("Another job has taken the place of this one.")
        return FAILED_EXIT
    except Superseded:
        print(f"Another replica has taken the place of {name}, so this one stops.")
        return 128 + signal.SIGTERM  # Neither success nor failure: either would end the job.
    except Aborted:
        failure = run.first_failure()
        print(f"{failure.name} failed:\n{failure.message}" if failure else "The job was cancelled.")
        if failure and failure.name != name and invocation.kind == "trainer":
            time.sleep(1)  # So that the service blames the replica that failed first.
        return FAILED_EXIT
    except Exception as error:
        traceback.print_exc()
        message = str(error) if isinstance(error, FlockError) else traceback.format_exc()
        with contextlib.suppress(OSError):  # The backend then quotes this process's output.
            (run.within(BRIEF_SECONDS) if isinstance(error, StorageError) else run).fail(name, message)
        return FAILED_EXIT
    return 0


def _serve(supervision: Supervision[PlanT], supervise: Callable[[Supervision[PlanT]], None]) -> None:
    supervision.look()
    if supervision.is_finished:
        return
    supervision.arrive()  # First, or a replica that is replaced while it imports would depose its replacement.
    if children.can_fork():
        preload()
    print(STARTED_LINE, flush=True)
    supervision.look()
    try:
        gpus.check(supervision)
        staged = staging.staged(supervision.run, supervision.plan, supervision.step)
        with staged as supervision.staged, supervision.children:
            supervise(supervision)
    except Exception:
        with contextlib.suppress(Aborted, OSError):
            supervision.glance()  # The error of a replica that has been replaced is not the job's.
        raise
    finally:
        if not supervision.is_superseded:  # The logs have the names of its replacement's.
            supervision.logs.sync(final=True)
    supervision.depart()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python -m tfx_flock.replica INVOCATION_URI")
    children.run_and_exit(lambda: main(sys.argv[1:]))
