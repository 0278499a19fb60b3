"""A search in the step's own process: the worker on the calling thread, and the chief on another."""

from __future__ import annotations

import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor

from tfx_flock.processes.resources import Ports
from tfx_flock.search.client import ChiefUnreachable, Client
from tfx_flock.settings.work import Search
from tfx_flock.steps.task import Task
from tfx_flock.tuner import chief, user_tuner, worker
from tfx_flock.tuner.group import Group

_WORKER = "worker-0/here"
_YEAR = 365 * 86400.0


def search(task: Task) -> None:
    with user_tuner.keras_tuner_mended(), contextlib.closing(Ports()) as ports:
        user = user_tuner.build(task, may_search=True)
        if user.has_searched:
            worker.search_alone(task, user)
            return
        # Nothing sends heartbeats, and a debugger may pause for any time.
        settings = Search.from_json(task.invocation.plan["search"])
        settings = dataclasses.replace(settings, lease_timeout=_YEAR, startup_timeout=_YEAR)
        server, publish = chief.prepare(task, user, settings)
        address = f"127.0.0.1:{ports.take()}"
        with ThreadPoolExecutor(1, "chief") as thread:
            leading = thread.submit(server.run, address, publish)
            client = Client(address, task.invocation.token, _YEAR, gives_up=leading.done)
            try:
                with contextlib.suppress(ChiefUnreachable):  # Its own error says why.
                    here = dataclasses.replace(task, details={"worker": _WORKER})
                    worker.take_part(here, user, Group(client), client, settings, memory=None)
            except BaseException:
                server.abandon()
                raise
            finally:
                client.close()
            leading.result()
