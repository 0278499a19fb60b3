"""No acknowledged trial is lost or counted twice, and the search ends, whatever happens in whatever order."""

import contextlib
import itertools
import os
import shutil
import tempfile
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.support.searches import Clock, Driver, ListOracle, report
from tfx_flock import Search
from tfx_flock.search import journal
from tfx_flock.search.journal import journal_of
from tfx_flock.search.ledger import Ledger
from tfx_flock.storage import Location

TRIALS = 6
SLOTS = st.sampled_from("abc")
DURABLE = st.sampled_from([True, True, False])


class SearchMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.folder, self.clock, self.serial = tempfile.mkdtemp(), Clock(), itertools.count()
        self.cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.cleanup.enter_context(mock.patch.object(journal, "BUNDLE_SIZE", 5))
        self.cleanup.enter_context(mock.patch.object(os, "fsync"))
        self.workers = {slot: f"{slot}/{next(self.serial)}" for slot in "abc"}
        self.held, self.sent, self.acknowledged, self.deposed = {}, [], {}, []
        self.run, self.results = "run", {}
        self.search = self.open()

    def open(self):
        rules = {"max_retries": 1, "max_consecutive_errors": None}
        search = Driver(self.folder, ListOracle(TRIALS), Search(startup_timeout=1e9), self.run, self.clock, **rules)
        search.session._writer._discard = Location.delete
        return search

    def deliver(self, search, request, is_durable=True):
        accepted = search.chief.finish(request)
        if is_durable:
            search.flush()
            if accepted and request["outcome"] == "completed":
                loss = request["reports"][0]["metrics"]["loss"]
                assert self.acknowledged.setdefault(request["trial"], loss) == loss, "two results were acknowledged"

    @rule(slot=SLOTS, reply_arrives=DURABLE)
    def ask(self, slot, reply_arrives):
        worker = self.workers[slot]
        if slot not in self.held and self.search.chief.enrol(worker):
            trial = self.search.ask(worker)
            if trial and reply_arrives:
                self.held[slot] = worker, trial.id, len(trial.attempts)

    @precondition(lambda self: self.held)
    @rule(
        data=st.data(),
        outcome=st.sampled_from(["completed", "completed", "error"]),
        is_delayed=st.booleans(),
        is_durable=DURABLE,
    )
    def finish(self, data, outcome, is_delayed, is_durable):
        lease = self.held.pop(data.draw(st.sampled_from(sorted(self.held))))
        # A worker runs an attempt once, and repeats that result until it is acknowledged.
        self.sent.append(self.results.setdefault(lease, report(*lease, float(next(self.serial)), outcome)))
        if not is_delayed:
            self.deliver(self.search, self.sent[-1], is_durable)

    @precondition(lambda self: self.sent)
    @rule(data=st.data(), to_old_chief=st.booleans())
    def deliver_late_or_again(self, data, to_old_chief):
        request = data.draw(st.sampled_from(self.sent))
        if to_old_chief and self.deposed:
            with contextlib.suppress(journal.Deposed):
                self.deliver(self.deposed.pop(), request)
        else:
            self.deliver(self.search, request)

    @rule(idle=st.integers(1, 3), time_for=st.integers(1, 3))
    def consult_the_oracle(self, idle, time_for):
        for task in self.search.session.agenda.next_tasks(idle)[:time_for]:
            self.search.session.agenda.done(task(), 0)

    @rule(slot=SLOTS, is_reported=st.booleans())
    def kill_a_worker(self, slot, is_reported):
        if is_reported:
            self.search.chief.heartbeat([], {self.workers[slot]: "was killed"})
        self.held.pop(slot, None)
        self.workers[slot] = f"{slot}/{next(self.serial)}"

    @rule(seconds=st.sampled_from([5, 61]), awake=st.sets(SLOTS))
    def pass_time(self, seconds, awake):
        self.search.wait(seconds, [self.workers[slot] for slot in awake])

    @rule(how=st.sampled_from(["crash", "crash while writing", "freeze", "new run"]))
    def restart_the_chief(self, how):
        if how == "crash while writing" and self.search.chief.outbox:
            writer = self.search.session._writer
            name = journal._object_name(writer._name, writer._count, writer._count)
            (journal_of(Location.of(self.folder)) / name).write(b'{"format":"tfx-fl')
        if how == "freeze":
            self.deposed.append(self.search)
        if how == "new run":
            self.run = f"run-{next(self.serial)}"
        self.search = self.open()

    @invariant()
    def acknowledged_results_are_on_disk_once(self):
        events = journal.Reader(journal_of(Location.of(self.folder))).read().events
        for ledger in (Ledger(events), self.search.ledger):
            for trial, loss in self.acknowledged.items():
                assert ledger.trials[trial].result["reports"][0]["metrics"]["loss"] == loss
        final = [event["trial"] for event in events if event["event"] == "finished" and not event["retry"]]
        for counted in (final, self.search.session.oracle.settled):
            assert len(counted) == len(set(counted))

    def teardown(self):
        with self.cleanup:
            self.search.wait(61)
            while self.search.ask("last/1"):
                self.search.finish("last/1", -1.0)
            assert self.search.ledger.ended["reason"] == "completed"
            assert sorted(self.search.session.oracle.settled) == [str(number) for number in range(TRIALS)]
            self.acknowledged_results_are_on_disk_once()


TestSearch = SearchMachine.TestCase
TestSearch.settings = settings(max_examples=150, stateful_step_count=50)
