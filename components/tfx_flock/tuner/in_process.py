"""A search in the step's own process: the worker on the calling thread, and the coordinator on another."""

from __future__ import annotations

import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor

from tfx_flock.compat import table
from tfx_flock.processes.resources import Ports
from tfx_flock.runtime.program import Context
from tfx_flock.search import server
from tfx_flock.search.client import Client, Unreachable
from tfx_flock.storage.invocation import SearchPlan
from tfx_flock.tuner import coordination, names, user_tuner, worker
from tfx_flock.tuner.gang_client import GangClient
from tfx_flock.tuner.trial_loop import TrialLoop
from tfx_flock.tuner.worker_state import WorkerState

_WORKER = f"{names.worker_name(0)}/here"
_YEAR = 365 * 86400.0


def search(context: Context[SearchPlan]) -> None:
    if context.plan.settings.pruner:  # Scoring inside an epoch must know what the step uses.
        context.patches.install(table.CHECKPOINTS)
    with contextlib.closing(Ports()) as ports:
        user = user_tuner.build(context, may_search=True)
        if user.is_serial:
            worker.search_alone(context, user)
            return
        # Nothing sends heartbeats, and a debugger may pause for any time.
        settings = dataclasses.replace(context.plan.settings, lease_timeout=_YEAR, startup_timeout=_YEAR)
        service, token = coordination.open_search(context, user, settings), context.invocation.token
        address = f"127.0.0.1:{ports.take()}"
        with ThreadPoolExecutor(1, "coordinator") as thread, coordination.watching_for_commands(context.run, service):
            serving = thread.submit(server.serve, service, address, token)
            client = Client(address, token, _YEAR, gives_up=serving.done)
            try:
                with contextlib.suppress(Unreachable):  # Its own error says why.
                    worker.take_part(
                        TrialLoop(WorkerState(context, settings, user, GangClient(client), _WORKER)), client
                    )
            except BaseException:
                service.abandon()
                raise
            finally:
                client.close()
            serving.result()
