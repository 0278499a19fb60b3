"""Serves a search over gRPC.

The event loop owns the chief. The oracle and the journal have a thread each, so neither a slow
suggestion nor a slow store delays a heartbeat.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import pydantic

from tfx_flock.errors import JobError
from tfx_flock.search import messages
from tfx_flock.search.agenda import work_through
from tfx_flock.search.ledger import Trial
from tfx_flock.search.session import Session

Message = dict[str, Any]

_TICK_SECONDS = 0.2
_FAREWELL_SECONDS = 10.0
_PRESENT_BEATS = 3
_AT_ONCE_SECONDS = 0.05


class Server:
    """Args:
    closer: the slot of the worker that runs the user's code after the last trial, if there is any such code.
    """

    def __init__(self, session: Session, token: str, closer: str | None = None) -> None:
        self._closer = closer
        self._conclusion: Message | None = None
        self._is_published = asyncio.Event()
        self._is_abandoned = False
        self._session = session
        self._chief = session.chief
        self._ledger = session.chief.ledger
        self._token = token.encode()
        self._idle: dict[str, asyncio.Future[None]] = {}
        self._released = False
        self._oracle_wanted = asyncio.Event()
        self._write_wanted = asyncio.Event()
        self._someone_left = asyncio.Event()
        self._next_write: list[asyncio.Future[None]] = []
        self._this_write: list[asyncio.Future[None]] | None = None

    def run(self, address: str, publish: Callable[[Message | None], None]) -> None:
        """Serves until the search ends, calls `publish`, releases the workers and returns."""
        asyncio.run(self._run(address, publish))

    def abandon(self) -> None:
        """Makes `run` return at once, with nothing published. Any thread may call it."""
        self._is_abandoned = True

    async def _run(self, address: str, publish: Callable[[Message | None], None]) -> None:
        server = grpc.aio.server(
            options=[
                ("grpc.max_receive_message_length", messages.MAX_REQUEST_BYTES),
                ("grpc.so_reuseport", 0),
            ]
        )
        handlers = {name: grpc.unary_unary_rpc_method_handler(self._handler(name)) for name in messages.REQUESTS}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(messages.SERVICE, handlers)])
        server.add_insecure_port(address)
        await server.start()
        tasks = [asyncio.create_task(job) for job in (self._lead(publish), self._write(), self._keep_time())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await server.stop(0.5)

    async def _lead(self, publish: Callable[[Message | None], None]) -> None:
        loop, agenda = asyncio.get_running_loop(), self._session.agenda
        oracle_thread = ThreadPoolExecutor(1, "oracle")
        while True:
            self._oracle_wanted.clear()
            if tasks := agenda.next_tasks(len(self._idle)):
                for event, seconds in await loop.run_in_executor(oracle_thread, work_through, tasks):
                    agenda.done(event, seconds)
                self._dispatch()
            elif self._ledger.ended:
                break
            else:
                await self._oracle_wanted.wait()
        await self._durable()
        best = await self._wait_for_closer(self._closer) if self._closer and not self._chief.failure() else None
        await loop.run_in_executor(oracle_thread, publish, best)
        self._is_published.set()
        self._released = True
        self._dispatch()
        deadline = loop.time() + _FAREWELL_SECONDS
        workers, within = self._chief.workers, _PRESENT_BEATS * max(1.0, self._chief.beat_interval)
        while loop.time() < deadline and set(workers.present(within)) - workers.revoked:
            self._someone_left.clear()
            await _wait(self._someone_left.wait(), _TICK_SECONDS)
        await loop.run_in_executor(oracle_thread, self._session.close)

    async def _wait_for_closer(self, slot: str) -> Message | None:
        self._released = True
        self._dispatch()
        patience, heard = self._chief.rules.search.startup_timeout, time.monotonic()
        while self._conclusion is None:
            if any(worker.startswith(f"{slot}/") for worker in self._chief.workers.present(patience / 2)):
                heard = time.monotonic()
            elif time.monotonic() - heard > patience:
                raise JobError(f"The trials are done, but {slot} is not there to run the tuner's `on_search_end`.")
            await asyncio.sleep(0.05)
        best: Message | None = self._conclusion["best"]
        return best

    async def _write(self) -> None:
        """Group commit: whatever happens during one write goes into the next."""
        loop, journal_thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "journal")
        while True:
            await self._write_wanted.wait()
            self._write_wanted.clear()
            self._this_write, self._next_write = self._next_write, []
            if batch := self._session.take_batch():
                await loop.run_in_executor(journal_thread, self._session.write, batch)
            for waiter in self._this_write:
                _wake(waiter)
            self._this_write = None

    async def _durable(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        if self._chief.outbox:
            self._next_write.append(waiter)
            self._write_wanted.set()
        elif self._this_write is not None:
            self._this_write.append(waiter)
        else:
            return
        await waiter

    async def _keep_time(self) -> None:
        flushed = time.monotonic()
        while not self._is_abandoned:
            self._chief.tick()
            self._changed()
            # Nobody waits for progress events, so they ride along with other writes where they can.
            if self._chief.outbox and time.monotonic() - flushed >= 1:
                flushed = time.monotonic()
                self._write_wanted.set()
            await asyncio.sleep(_TICK_SECONDS)

    def _changed(self) -> None:
        self._dispatch()
        self._oracle_wanted.set()

    def _dispatch(self) -> None:
        while self._idle and (self._released or (self._ledger.waiting and not self._ledger.ended)):
            worker = next(iter(self._idle))
            waiter = self._idle.pop(worker)
            if not waiter.done():
                if not self._chief.workers.is_retired(worker):
                    self._chief.assign(worker)
                waiter.set_result(None)

    def _handler(self, method: str) -> Callable[[bytes, Any], Coroutine[Any, Any, bytes]]:
        checker = pydantic.TypeAdapter(messages.REQUESTS[method])
        serve = getattr(self, f"_on_{method}")

        async def handle(data: bytes, context: Any) -> bytes:
            token = next((v for k, v in context.invocation_metadata() if k == messages.TOKEN_HEADER), "")
            if not hmac.compare_digest(token.encode(), self._token):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "The call lacks this job's token.")
            try:
                request = json.loads(data)
                checker.validate_python(request, strict=True)
            except (ValueError, RecursionError) as error:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"Malformed {method}: {str(error)[:500]}")
            return json.dumps(await serve(request)).encode()

        return handle

    async def _on_ask(self, request: Message) -> Message:
        reply = await self._next_trial(request, messages.LONG_POLL_SECONDS)
        if reply["answer"] == "trial":
            await self._durable()
        return reply

    async def _next_trial(self, request: Message, patience: float) -> Message:
        worker = request["worker"]
        if not self._chief.enrol(worker):
            return {"answer": "retire"}
        if (trial := self._chief.assign(worker)) is None and not self._released:
            loop = asyncio.get_running_loop()
            waiter = self._idle[worker] = loop.create_future()
            timer = loop.call_later(patience, _wake, waiter)
            self._oracle_wanted.set()
            try:
                await waiter
            finally:
                timer.cancel()
                if self._idle.get(worker) is waiter:
                    del self._idle[worker]
            trial = self._ledger.leases.get(worker)
        else:
            self._changed()
        if trial is None:
            return {"answer": "stop" if self._released else "wait"}
        return {
            "answer": "trial",
            "trial": trial.id,
            "attempt": len(trial.attempts),
            "values": trial.values,
            "space": self._ledger.space[request["known_space"] :],
            "space_size": trial.space_size,
            "checkpoint": trial.checkpoint,
            "declare": self._chief.awaits_space,
        }

    async def _on_declare(self, request: Message) -> Message:
        self._chief.declare(request)
        self._changed()
        return {}

    async def _on_progress(self, request: Message) -> Message:
        return {"prune": self._chief.progress(request)}

    async def _on_saved(self, request: Message) -> Message:
        self._chief.saved(request)
        await self._durable()
        return {}

    async def _on_finish(self, request: Message) -> Message:
        reply: Message = {"accepted": self._chief.finish(request)}
        self._changed()
        if "known_space" in request:
            reply["next"] = await self._next_trial(request, _AT_ONCE_SECONDS)
        await self._durable()
        return reply

    async def _on_heartbeat(self, request: Message) -> Message:
        revoked = self._chief.heartbeat(request["alive"], request["dead"])
        if request["dead"]:
            self._changed()
        return {"revoked": revoked, "interval": self._chief.beat_interval}

    async def _on_leave(self, request: Message) -> Message:
        self._chief.leave(request["worker"])
        self._someone_left.set()
        return {}

    async def _on_conclude(self, request: Message) -> Message:
        self._conclusion = request
        await self._is_published.wait()
        return {}

    async def _on_trials(self, request: Message) -> Message:
        # The result that this worker has just delivered should be in the answer.
        pending, deadline = set(self._ledger.unsettled), time.monotonic() + messages.LONG_POLL_SECONDS
        while pending & self._ledger.unsettled.keys() and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        trials = list(self._ledger.trials.values()) if request.get("all") else []
        trials += self._ledger.ranked()[: request["best"]] if "best" in request else []
        trials += filter(None, [self._ledger.trials.get(request.get("trial", ""))])
        return {"space": self._ledger.space, "trials": [_describe(trial) for trial in trials]}


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _describe(trial: Trial) -> Message:
    return {
        "trial": trial.id,
        "status": trial.status.value,
        "values": trial.values,
        "score": trial.score,
        "best_step": trial.best_step,
        "message": trial.message,
        "reports": (trial.result or {}).get("reports", []),
        "checkpoint": trial.checkpoint,
    }


async def _wait(awaitable: Awaitable[object], seconds: float) -> None:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(awaitable, seconds)
