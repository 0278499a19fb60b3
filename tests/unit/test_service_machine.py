"""No acknowledged trial is lost or counted twice, and the search ends, whatever happens in whatever order.

The real service runs on an event loop whose clock the test moves. Its two threads do a piece of work only when a
rule says so, so a reply that came before its write would be seen.
"""

import asyncio
import contextlib
import itertools
import os
import shutil
import tempfile
from concurrent.futures import Executor, Future
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.support.searches import Clock, ListScheduler, open_session, report
from tfx_flock import Search
from tfx_flock.search import events, journal, messages
from tfx_flock.search.ledger import Ledger
from tfx_flock.search.service import Service
from tfx_flock.storage.location import Location
from tfx_flock.storage.run import State

TRIALS = 6
SLOTS = st.sampled_from("abc")
MOSTLY = st.sampled_from([True, True, False])


class ManualThread(Executor):
    def __init__(self):
        self.queue = []

    def submit(self, function, *args):
        self.queue.append((future := Future(), function, args))
        return future

    def work(self):
        if self.queue:
            future, function, args = self.queue.pop(0)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args))
                except journal.Deposed as error:
                    future.set_exception(error)


class Process:
    """One coordinator's."""

    def __init__(self, folder, run, clock):
        rules = {"max_retries": 1, "max_consecutive_errors": None}
        self.session = open_session(folder, ListScheduler(TRIALS), Search(startup_timeout=1e9), run, clock, **rules)
        self.session._writer._discard = Location.delete
        self.ledger = self.session.coordinator.ledger
        self.threads, self.published = {"scheduler": ManualThread(), "journal": ManualThread()}, []
        self.service = Service(self.session, self.published.append, make_thread=self.threads.get)
        self.loop = asyncio.new_event_loop()
        self.loop.time = clock
        self.running = self.loop.create_task(self.service.run())
        self.turn()

    def call(self, request, on_reply=lambda reply: None):
        async def call():
            on_reply(await self.service.answer(request))

        task = self.loop.create_task(call())
        self.turn()
        return task

    def work(self, *threads):
        for name in threads:
            self.threads[name].work()
            self.turn()

    def turn(self):
        for _ in range(6):
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()

    def close(self):
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.turn()
        self.loop.close()
        assert self.running.cancelled() or isinstance(self.running.exception(), journal.Deposed | None)


class SearchMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.folder, self.clock, self.serial = tempfile.mkdtemp(), Clock(), itertools.count()
        self.journal = State(Location.of(self.folder)).journal
        self.cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.cleanup.enter_context(mock.patch.object(journal, "BUNDLE_SIZE", 5))
        self.cleanup.enter_context(mock.patch.object(os, "fsync"))
        self.workers = {slot: f"{slot}/{next(self.serial)}" for slot in "abc"}
        self.held, self.results, self.calls, self.deposed = {}, {}, [], []
        self.assigned, self.saved, self.acknowledged = set(), set(), set()
        self.run = "run"
        self.open()

    def open(self):
        self.process = Process(self.folder, self.run, self.clock)
        self.cleanup.callback(self.process.close)

    def take(self, worker, reply, arrives=True):
        if isinstance(reply, messages.Assignment):
            self.assigned.add(lease := (worker, reply.trial, reply.attempt))
            if arrives and worker in self.workers.values():
                self.held[messages.slot_of(worker)] = lease

    def deliver(self, process, request):
        def on_receipt(receipt):
            if receipt.accepted and request.outcome == "completed":
                self.acknowledged.add((request.trial, request.reports[0].metrics["loss"]))

        self.calls.append(process.call(request, on_receipt))

    @rule(slot=SLOTS, reply_arrives=MOSTLY, is_served=MOSTLY)
    def ask(self, slot, reply_arrives, is_served):
        worker = self.workers[slot]
        if slot not in self.held:
            self.calls.append(
                self.process.call(messages.Ask(worker, 0), lambda reply: self.take(worker, reply, reply_arrives))
            )
            self.process.work(*["scheduler", "journal"] * 2 * is_served)

    @precondition(lambda self: self.held)
    @rule(data=st.data(), outcome=st.sampled_from(["completed", "completed", "error"]), at_once=MOSTLY)
    def finish(self, data, outcome, at_once):
        lease = self.held.pop(data.draw(st.sampled_from(sorted(self.held))))
        # A worker runs an attempt once, and repeats that result until it is acknowledged.
        result = report(*lease, next(self.serial), outcome)
        result = self.results.setdefault(lease, result)
        if at_once:
            self.deliver(self.process, result)

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def save(self, data):
        worker, *_ = lease = self.held[data.draw(st.sampled_from(sorted(self.held)))]
        name, trial = f"{next(self.serial)}.zip", self.process.ledger.leases.get(worker)
        if trial and lease[1:] == (trial.id, len(trial.attempts)):
            self.calls.append(self.process.call(messages.Save(*lease, name), lambda _: self.saved.add(name)))

    @precondition(lambda self: self.results)
    @rule(data=st.data(), to_a_deposed_one=st.booleans())
    def deliver_late_or_again(self, data, to_a_deposed_one):
        request = self.results[data.draw(st.sampled_from(sorted(self.results)))]
        if to_a_deposed_one and self.deposed:
            self.deliver(process := self.deposed.pop(), request)
            process.work(*["journal", "scheduler"] * 2)
        else:
            self.deliver(self.process, request)

    @rule(threads=st.lists(st.sampled_from(["scheduler", "journal"]), min_size=1, max_size=3))
    def let_threads_work(self, threads):
        self.process.work(*threads)

    @rule(slot=SLOTS, is_reported=st.booleans())
    def kill_a_worker(self, slot, is_reported):
        if is_reported:
            self.calls.append(self.process.call(messages.Heartbeat([], {self.workers[slot]: "was killed"})))
        self.held.pop(slot, None)
        self.workers[slot] = f"{slot}/{next(self.serial)}"

    @rule(seconds=st.sampled_from([1, 65]), awake=st.sets(SLOTS))
    def pass_time(self, seconds, awake):
        for _ in range(3):
            self.clock.now += seconds / 3
            self.calls.append(self.process.call(messages.Heartbeat([self.workers[slot] for slot in awake], {})))

    @rule(how=st.sampled_from(["crash", "crash while writing", "freeze", "new run"]))
    def restart_the_coordinator(self, how):
        if how == "crash while writing" and self.process.threads["journal"].queue:
            writer = self.process.session._writer
            (self.journal / journal._object_name(writer._name, writer._count, writer._count)).write(b'{"format":"t')
        if how == "freeze":
            self.deposed.append(self.process)
        if how == "new run":
            self.run = f"run-{next(self.serial)}"
        self.open()

    @invariant()
    def whatever_was_acknowledged_is_on_disk_once(self):
        for call in filter(asyncio.Task.done, self.calls):
            call.result()
        self.calls = [call for call in self.calls if not call.done()]
        history = journal.Reader(self.journal).read().events
        for ledger in (Ledger(history), self.process.ledger):
            results = {
                (trial.id, trial.result.reports[0].metrics["loss"])
                for trial in ledger.trials.values()
                if trial.result and trial.result.reports
            }
            assert self.acknowledged <= results
        assert self.assigned <= {(e.worker, e.trial, e.attempt) for e in history if isinstance(e, events.Started)}
        assert self.saved <= {event.checkpoint for event in history if isinstance(event, events.Saved)}
        final = [event.trial for event in history if isinstance(event, events.Finished) and not event.retry]
        for counted in (final, self.process.session.scheduler.settled):
            assert len(counted) == len(set(counted))
        assert not self.process.published or Ledger(history).ended

    def teardown(self):
        with self.cleanup:
            self.workers = {"a": "a/last"}
            for _ in range(100):
                self.held.clear()
                self.ask("a", reply_arrives=True, is_served=True)
                if self.held:
                    self.deliver(self.process, report(*self.held["a"], -1.0))
                self.pass_time(25, ["a"])
                if self.process.running.done():
                    break
            self.process.running.result()
            assert (self.process.ledger.ended.reason, self.process.published) == ("completed", [None])
            assert sorted(self.process.session.scheduler.settled) == [str(number) for number in range(TRIALS)]
            self.whatever_was_acknowledged_is_on_disk_once()


TestSearch = SearchMachine.TestCase
TestSearch.settings = settings(max_examples=150, stateful_step_count=50)
