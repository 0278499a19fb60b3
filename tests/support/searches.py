"""Drives a search by hand: no threads, no network, and a clock that the test moves."""

from tfx_flock import Search
from tfx_flock.search import events, messages
from tfx_flock.search.coordinator import Rules
from tfx_flock.search.events import Objective, Outcome, Report, TrialStatus
from tfx_flock.search.scheduler import Decision, Description
from tfx_flock.search.scheduler_queue import make_calls
from tfx_flock.search.session import RunInfo, Session
from tfx_flock.storage.location import Location
from tfx_flock.storage.run import State


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


class ListScheduler:
    """Proposes x = 0, 1, 2 and so on. A trial's score is the `loss` that it reports."""

    def __init__(self, trials=3):
        self.trials, self.proposed, self.settled = trials, 0, []

    def describe(self):
        return Description("list", Objective("loss", "min", {"loss": "min"}), [], 1, self.trials)

    def replay(self, history):
        self.proposed = sum(isinstance(event, events.Proposed) for event in history)
        self.settled = [event.trial for event in history if isinstance(event, events.Settled)]

    def suggest(self):
        if self.proposed == self.trials:
            return None
        self.proposed += 1
        return events.Proposed(trial=str(self.proposed - 1), values={"x": self.proposed - 1})

    def extend(self, max_trials):
        self.trials = max_trials
        return events.Extended(limit="max_trials", value=max_trials)

    def on_declared(self, trial_id, declarations):
        return events.Declared(trial=trial_id, declarations=declarations)

    def on_progress(self, progress):
        return Decision.CONTINUE

    def on_result(self, trial):
        self.settled.append(trial.id)
        if not trial.result.outcome.is_scored:
            return events.Settled(trial=trial.id, status=TrialStatus.FAILED)
        status, score = TrialStatus(trial.result.outcome.value), trial.result.reports[0].metrics["loss"]
        return events.Settled(trial=trial.id, status=status, score=score, objectives={"loss": score})


def report(worker, trial, attempt, loss=1.0, outcome="completed", **fields):
    metrics = {name: float(value) for name, value in (loss if isinstance(loss, dict) else {"loss": loss}).items()}
    return messages.Finish(worker, trial, attempt, Outcome(outcome), **{"reports": [Report(0, metrics)], **fields})


def open_session(folder, scheduler=None, search=None, run="run-1", clock=None, data=None, **rules):
    run_info, rules = RunInfo(run, 2, data or {}), Rules(search or Search(), **rules)
    return Session(State(Location.of(folder)), scheduler or ListScheduler(), rules, run_info, clock)


class Driver:
    def __init__(self, folder, scheduler=None, search=None, clock=None, **options):
        self.clock = clock or Clock()
        self.session = open_session(folder, scheduler, search, clock=self.clock, **options)
        self.coordinator, self.ledger = self.session.coordinator, self.session.coordinator.ledger

    def think(self, idle=0):
        while calls := self.session.queue.next_calls(idle):
            for event, _ in make_calls(calls):
                self.session.queue.done(event, 0)

    def flush(self):
        if batch := self.session.take_batch():
            self.session.write(batch)

    def ask(self, worker):
        self.coordinator.enrol(worker)
        self.think(idle=1)
        trial = self.coordinator.assign(worker)
        self.flush()
        return trial

    def lease(self, worker):
        trial = self.ledger.leases[worker]
        return worker, trial.id, len(trial.attempts)

    def finish(self, worker, *args, **fields):
        accepted = self.coordinator.finish(report(*self.lease(worker), *args, **fields))
        self.think()
        self.flush()
        return accepted

    def wait(self, seconds, alive=()):
        for _ in range(int(seconds)):
            self.clock.now += 1
            self.coordinator.heartbeat(alive, {})
            self.coordinator.tick()
        self.think()
