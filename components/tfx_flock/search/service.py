"""Answers workers' requests, and drives a search to its end.

The event loop owns the coordinator. The scheduler and the journal have a thread each, so neither a slow
suggestion nor a slow store delays a heartbeat or a progress report.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor

from typing_extensions import assert_never

from tfx_flock.errors import JobError
from tfx_flock.jsonable import JsonObject
from tfx_flock.search import messages
from tfx_flock.search.coordinator import HOLD_SECONDS
from tfx_flock.search.events import EndReason
from tfx_flock.search.ledger import Trial
from tfx_flock.search.messages import Assignment, Nothing, NoTrial
from tfx_flock.search.scheduler_queue import make_calls
from tfx_flock.search.session import Session
from tfx_flock.storage.signals import Extend, Signal, Signals, StopTrial

Publish = Callable[[JsonObject | None], None]
"""Writes the outputs, given the best hyperparameters if the user's tuner has chosen them."""

_TICK_SECONDS = 0.2
_EXIT_SECONDS = 10.0
_MISSED_HEARTBEATS = 3
_POLL_SECONDS = 0.05
_PROBES_PER_TIMEOUT = 10


def _own_thread(name: str) -> Executor:
    return ThreadPoolExecutor(1, name)


class Service:
    """One search's requests, whatever carries them.

    Args:
        finalizer: the slot of the worker that runs the user's code after the last trial, if there is any such code.
    """

    def __init__(
        self,
        session: Session,
        publish: Publish,
        finalizer: str | None = None,
        make_thread: Callable[[str], Executor] = _own_thread,
    ) -> None:
        self._session, self._publish, self._finalizer = session, publish, finalizer
        self._coordinator, self._ledger = session.coordinator, session.coordinator.ledger
        self._scheduler_thread, self._journal_thread = make_thread("scheduler"), make_thread("journal")
        self.data = messages.Data({})
        self._idle: dict[str, asyncio.Future[None]] = {}
        self._is_released = self._is_abandoned = self._wants_probe = False
        self._signals = Signals()
        self._conclusion: messages.Conclude | None = None
        self._scheduler_wanted, self._write_wanted = asyncio.Event(), asyncio.Event()
        self._someone_left, self._published = asyncio.Event(), asyncio.Event()
        self._next_write: list[asyncio.Future[None]] = []
        self._this_write: list[asyncio.Future[None]] | None = None
        self._write_began = 0.0

    async def run(self) -> None:
        """Returns once the search has ended, its outputs are published and its workers are released."""
        loops = [asyncio.create_task(loop) for loop in (self._lead(), self._write(), self._keep_time())]
        try:
            done, _ = await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for loop in loops:
                loop.cancel()

    def abandon(self) -> None:
        """Makes `run` return at once, with nothing published. It may be called from another thread."""
        self._is_abandoned = True

    def steer(self, signals: Signals) -> None:
        """Has the search follow the commands among them. It may be called from another thread."""
        self._signals = signals

    async def answer(self, request: messages.Call) -> object:
        """The request's reply, once whatever it acknowledges is durable."""
        coordinator = self._coordinator
        match request:
            case messages.Ask():
                coordinator.lower_limit(request.max_trials)
                reply = await self._next_trial(request)
                if isinstance(reply, Assignment):
                    await self._durable()
                return reply
            case messages.Progress():
                return messages.Verdict(coordinator.progress(request), coordinator.wants_weights(request))
            case messages.Rank():
                return messages.Ranking(coordinator.is_among_best(request))
            case messages.Finish():
                accepted = coordinator.finish(request)
                self._changed()
                await self._durable()
                return messages.Receipt(accepted)
            case messages.Heartbeat():
                revoked = coordinator.heartbeat(request.alive, request.dead, request.stalled)
                coordinator.hold(request.held_up)
                if request.dead:
                    self._changed()
                return messages.HeartbeatReply(revoked, coordinator.heartbeat_interval)
            case messages.GetTrials():
                return await self._get_trials(request)
            case messages.GetData():
                return self.data
            case messages.LowerLimit():
                coordinator.lower_limit(request.max_trials)
            case messages.Declare():
                coordinator.declare(request)
                self._changed()
            case messages.Save():
                coordinator.save(request)
                await self._durable()
            case messages.Lead():
                coordinator.lead(request)
            case messages.Leave():
                coordinator.leave(request.worker)
                self._someone_left.set()
            case messages.Conclude():
                self._conclusion = request
                await self._published.wait()
            case _:
                assert_never(request)
        return Nothing()

    async def _lead(self) -> None:
        loop, queue = asyncio.get_running_loop(), self._session.queue
        while True:
            self._scheduler_wanted.clear()
            if calls := queue.next_calls(len(self._idle)):
                for event, seconds in await loop.run_in_executor(self._scheduler_thread, make_calls, calls):
                    queue.done(event, seconds)
                self._dispatch()
            elif self._ledger.ended:
                break
            else:
                self._dispatch()  # The finalists may have been set to run again.
                await self._scheduler_wanted.wait()
        await self._durable()
        best = (
            await self._wait_for_finalizer(self._finalizer)
            if self._finalizer and not self._coordinator.failure()
            else None
        )
        await loop.run_in_executor(self._scheduler_thread, self._publish, best)
        self._published.set()
        self._release()
        await self._see_workers_out()
        await loop.run_in_executor(self._scheduler_thread, self._session.close)

    async def _wait_for_finalizer(self, slot: str) -> JsonObject | None:
        self._release()
        now, patience = asyncio.get_running_loop().time, self._coordinator.rules.search.startup_timeout
        heard = now()
        while self._conclusion is None:
            if slot in map(messages.slot_of, self._coordinator.workers.present(patience / 2)):
                heard = now()
            elif now() - heard > patience:
                raise JobError(f"The trials are done, but {slot} is not there to run the tuner's `on_search_end`.")
            await asyncio.sleep(_POLL_SECONDS)
        return self._conclusion.best

    async def _see_workers_out(self) -> None:
        coordinator, now = self._coordinator, asyncio.get_running_loop().time
        deadline, within = now() + _EXIT_SECONDS, _MISSED_HEARTBEATS * max(1.0, coordinator.heartbeat_interval)
        while now() < deadline and not all(map(coordinator.is_revoked, coordinator.workers.present(within))):
            self._someone_left.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._someone_left.wait(), _TICK_SECONDS)

    async def _write(self) -> None:
        """Group commit: whatever happens during one write goes into the next."""
        while True:
            await self._write_wanted.wait()
            self._write_wanted.clear()
            self._this_write, self._next_write = self._next_write, []
            self._write_began = asyncio.get_running_loop().time()
            if (batch := self._session.take_batch()) or self._wants_probe:
                self._wants_probe = False
                await asyncio.get_running_loop().run_in_executor(self._journal_thread, self._session.write, batch)
            for waiter in self._this_write:
                _wake(waiter)
            self._this_write = None

    async def _durable(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        if self._coordinator.outbox:
            self._next_write.append(waiter)
            self._write_wanted.set()
        elif self._this_write is not None:
            self._this_write.append(waiter)
        else:
            return
        await waiter

    async def _keep_time(self) -> None:
        now = asyncio.get_running_loop().time
        flushed, limit = now(), self._coordinator.rules.search.trial_timeout
        while not self._is_abandoned:
            if self._this_write is not None and now() - self._write_began > HOLD_SECONDS:
                self._coordinator.hold(self._ledger.leases)
            self._follow_commands()
            self._coordinator.tick()
            self._changed()
            # Nobody waits for progress events, so they ride along with other writes where they can.
            if self._coordinator.outbox and now() - flushed >= 1:
                flushed = now()
                self._write_wanted.set()
            # A trial may be waiting for its data, in which case only a request of ours shows the outage.
            elif limit and now() - flushed >= max(1, limit / _PROBES_PER_TIMEOUT):
                flushed, self._wants_probe = now(), True
                self._write_wanted.set()
            await asyncio.sleep(_TICK_SECONDS)

    def _follow_commands(self) -> None:
        signals = self._signals
        for fact in signals:
            if isinstance(fact, StopTrial):
                self._coordinator.stop_trial(fact.trial)
            elif isinstance(fact, Extend):
                self._coordinator.extend(fact.limit, fact.value)
        if Signal.WRAP_UP in signals:
            self._coordinator.end(EndReason.STOPPED)

    def _changed(self) -> None:
        self._dispatch()
        self._scheduler_wanted.set()

    def _release(self) -> None:
        self._is_released = True
        self._dispatch()

    def _dispatch(self) -> None:
        while self._idle and (self._is_released or (self._ledger.waiting and not self._ledger.ended)):
            worker = next(iter(self._idle))
            waiter = self._idle.pop(worker)
            if not waiter.done():
                if not self._coordinator.workers.is_retired(worker):
                    self._coordinator.assign(worker)
                waiter.set_result(None)

    async def _next_trial(self, request: messages.Ask) -> Assignment | NoTrial:
        worker = request.worker
        if not self._coordinator.enrol(worker):
            return NoTrial("retire")
        if (trial := self._coordinator.assign(worker)) is None and not self._is_released:
            loop = asyncio.get_running_loop()
            waiter = self._idle[worker] = loop.create_future()
            timer = loop.call_later(messages.LONG_POLL_SECONDS, _wake, waiter)
            self._scheduler_wanted.set()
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
            return NoTrial("stop" if self._is_released else "wait")
        return Assignment(
            answer="trial",
            trial=trial.id,
            attempt=len(trial.attempts),
            values=trial.values,
            space=self._ledger.space[request.known_space :],
            space_size=trial.space_size,
            checkpoint=trial.checkpoint,
            declare=self._coordinator.awaits_space,
        )

    async def _get_trials(self, request: messages.GetTrials) -> messages.TrialViews:
        # The result that this worker has just delivered should be in the answer.
        ledger, now = self._ledger, asyncio.get_running_loop().time
        pending, deadline = set(ledger.unsettled), now() + messages.LONG_POLL_SECONDS
        while pending & ledger.unsettled.keys() and now() < deadline:
            await asyncio.sleep(0.005)
        trials = list(ledger.trials.values()) if request.all else []
        trials += ledger.ranked()[: request.best] if request.best else []
        trials += filter(None, [ledger.find(request.trial or "")])
        raised = [fact.value for fact in self._signals if isinstance(fact, Extend) and fact.limit == "max_trials"]
        return messages.TrialViews(ledger.space, [_view(trial) for trial in trials], raised)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _view(trial: Trial) -> messages.TrialView:
    return messages.TrialView(
        trial=trial.id,
        status=trial.status,
        values=trial.values,
        score=trial.score,
        best_step=trial.best_step,
        message=trial.message,
        reports=trial.result.reports if trial.result else [],
        checkpoint=trial.checkpoint,
    )
