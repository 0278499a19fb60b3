"""Where a step stands, from its state directory alone."""

from __future__ import annotations

import os
import socket
import time
from typing import Any

from tfx_flock.report import states, summary
from tfx_flock.steps.run import Run
from tfx_flock.storage import Location


def describe(state: Location) -> dict[str, Any]:
    """What `tfx-flock status --json` prints for one step."""
    run, ledger = next(reversed(Run.all_in(state)), None), states.read(state)
    job, closed, failure = (run.read_note("job"), run.read_note("closed"), run.first_failure()) if run else (None,) * 3
    progress, outcome = run and run.read_note("progress"), state_of(run) if run else "unknown"
    search = ledger and summary.summarise(ledger, time.time())
    if search and outcome != "running":
        counts = search["trials"]
        counts["waiting"], counts["running"] = counts["waiting"] + counts["running"], 0
        search |= {"busy_workers": 0, "seconds_left": None}
    error = f"{failure['name']}: {failure['message']}" if failure else (closed or {}).get("error")
    return {
        "title": job["title"] if job else state.name,
        "kind": job["kind"] if job else "tuner",
        "backend": job and job["backend"]["backend"],
        "state": outcome,
        "directory": state.uri,
        "error": error if outcome == "failed" else None,
        "search": search,
        "training": progress and {"epoch": progress["done"], "epochs": progress["total"], "metrics": progress["logs"]},
    }


def state_of(run: Run) -> str:
    """`running`, `succeeded`, `failed`, `cancelled`, or `abandoned` where its executor was killed."""
    if closed := run.read_note("closed"):
        return str(closed["outcome"])
    signals, job = run.signals(), run.read_note("job")
    for name, outcome in (("finished", "succeeded"), ("cancelled", "cancelled"), ("failed.", "failed")):
        if any(signal.startswith(name) for signal in signals):
            return outcome
    # A job on a cluster outlives its executor, and a local one does not.
    is_here = job and job["backend"]["backend"] == "local" and job["host"] == socket.gethostname()
    return "abandoned" if job and is_here and not _exists(job["pid"]) else "running"


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return True
