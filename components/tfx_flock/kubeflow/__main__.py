"""The entry point of every step: `python -m tfx_flock.kubeflow TASK EXECUTOR_INPUT [PATH...]`.

The paths are the launcher's copies of the task's inputs and then its outputs, each in the order of their names.
"""

from __future__ import annotations

import functools
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from absl import flags, logging

from tfx_flock import jsonable
from tfx_flock.errors import FlockError
from tfx_flock.kubeflow import bundled_store, filesystem, retries
from tfx_flock.kubeflow.execution import Call, Execution
from tfx_flock.kubeflow.places import RuntimeArtifact, needs_copy
from tfx_flock.kubeflow.task import Task
from tfx_flock.runtime import orphans
from tfx_flock.storage.location import Location

_LOGS = "executor-logs"
_ORPHAN_SECONDS = "300"


def main(argv: list[str], is_retry: bool) -> None:
    task, given, paths = _with_its_store(Task.from_argument(argv[0])), json.loads(argv[1]), argv[2:]
    inputs, outputs = (
        {
            name: jsonable.load(RuntimeArtifact, listed["artifacts"][0])
            for name, listed in sorted(given.get(side, {}).get("artifacts", {}).items())
        }
        for side in ("inputs", "outputs")
    )
    uris = [each.uri for name, each in (*inputs.items(), *outputs.items()) if name != _LOGS]
    values = given.get("inputs", {}).get("parameterValues", {})
    call = Call(values, inputs, outputs, dict(zip(uris, paths, strict=True)))
    if is_retry:  # The launcher would upload what the last try has left.
        for output in (each for name, each in outputs.items() if name != _LOGS and needs_copy(each.uri)):
            Location.of(call.copies[output.uri]).erase()
    with tempfile.TemporaryDirectory(prefix="tfx-flock-", ignore_cleanup_errors=True) as scratch:
        described = Execution(task, call, Path(scratch)).run()
    result = Path(given["outputs"]["outputFile"])
    result.parent.mkdir(parents=True, exist_ok=True)
    result.write_text(
        json.dumps({"artifacts": {key: {"artifacts": [{"metadata": each}]} for key, each in described.items()}})
    )


def _with_its_store(task: Task) -> Task:
    compiled = bundled_store.ENDPOINTS[0]
    if os.environ.get(bundled_store.VARIABLE) != compiled:
        return task
    os.environ[bundled_store.VARIABLE] = found = bundled_store.find()
    return replace(task, env={name: found if value == compiled else value for name, value in task.env.items()})


def _attempt(argv: list[str], is_retry: bool) -> None:
    try:
        main(argv, is_retry)
    except FlockError as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    arguments = sys.argv[1:]
    del sys.argv[1:]  # TFX hands the command line to executors, and to Beam.
    flags.FLAGS(sys.argv)
    logging.set_verbosity(logging.INFO)
    filesystem.register()
    # Terminating a run gives this process about a second, and deletes no pod that could take the job with it.
    os.environ.setdefault(orphans.VARIABLE, _ORPHAN_SECONDS)
    sys.exit(retries.run(functools.partial(_attempt, arguments)))
