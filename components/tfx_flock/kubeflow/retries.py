"""Who tries a failed step again. From 2.17 the server's own policy leaves out a non-zero exit."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable

from tfx_flock.processes import children

VARIABLE = "TFX_FLOCK_RETRIES"
"""How often the step's own pod runs it again."""
_LAST_THAT_RETRIES_FAILURES, _FIRST_WITH_POLICY = (2, 16), (2, 18)
_FIRST_PAUSE, _LONGEST_PAUSE, _ENDING_SECONDS = 2, 120, 150
# Argo retries nothing once a step has taken this long, and the server's default is an hour.
_BACKOFF = {"backoffDuration": "10s", "backoffFactor": 2.0, "backoffMaxDuration": f"{90 * 24 * 3600}s"}

Version = tuple[int, ...]


def policy(count: int, server: Version | None) -> dict[str, object]:
    """A task's `retryPolicy`. A server rejects a file with a field that it does not know."""
    always = {"policy": "POLICY_ALWAYS"} if server and server >= _FIRST_WITH_POLICY else {}
    return {"maxRetryCount": count, **_BACKOFF, **always}


def are_left_to(server: Version | None) -> bool:
    """Whether this server is known to retry a step that fails."""
    return server is not None and not _LAST_THAT_RETRIES_FAILURES < server < _FIRST_WITH_POLICY


def run(attempt: Callable[[bool], None]) -> int:
    """Calls `attempt` with whether it is a retry, each time in a new process, and returns the last exit status."""
    # If this pod is itself a retry, an earlier one may have used the tries up.
    count = 0 if int(os.environ.get("KFP_RETRY_INDEX", "0")) else int(os.environ.get(VARIABLE, "0"))
    if not count:
        attempt(False)
        return 0
    with children.sigterm_raises():
        for number in itertools.count():
            if not (code := _in_new_process(attempt, number > 0)) or number == count:
                break
            print(f"The step {children.describe_exit(code)}. Retry {number + 1} of {count} follows.", file=sys.stderr)
            time.sleep(min(_FIRST_PAUSE * 2**number, _LONGEST_PAUSE))
    return code if code >= 0 else 128 - code


def _in_new_process(attempt: Callable[[bool], None], is_retry: bool) -> int:
    def enter(parent: int) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        children.die_with_parent(parent, signal.SIGTERM)
        attempt(is_retry)

    process = multiprocessing.get_context("fork").Process(target=enter, args=(os.getpid(),))
    process.start()
    try:
        process.join()  # The pod's own deadline bounds this.
    finally:
        process.terminate()
        process.join(_ENDING_SECONDS)
    return process.exitcode or 0
