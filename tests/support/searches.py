"""Drives a search by hand: no threads, no network, and a clock that the test moves."""

from tfx_flock import Search
from tfx_flock.search.agenda import work_through
from tfx_flock.search.chief import Rules
from tfx_flock.search.session import Session
from tfx_flock.storage import Location


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


class ListOracle:
    """Proposes x = 0, 1, 2 and so on. A trial's score is the `loss` that it reports."""

    def __init__(self, trials=3):
        self.trials, self.proposed, self.settled = trials, 0, []

    def describe(self):
        objective = {"name": "loss", "direction": "min", "parts": {"loss": "min"}}
        return {
            "signature": {"oracle": "list", "objective": objective, "space": []},
            "seed": 1,
            "max_trials": self.trials,
        }

    def replay(self, events):
        self.proposed = sum(event["event"] == "proposed" for event in events)
        self.settled = [event["trial"] for event in events if event["event"] == "settled"]

    def propose(self):
        if self.proposed == self.trials:
            return None
        self.proposed += 1
        return {"event": "proposed", "trial": str(self.proposed - 1), "values": {"x": self.proposed - 1}}

    def declare(self, trial_id, space):
        return {"event": "declared", "trial": trial_id, "declarations": space}

    def settle(self, trial):
        self.settled.append(trial.id)
        event = {"event": "settled", "trial": trial.id, "status": "failed"}
        if trial.result["outcome"] in ("completed", "pruned"):
            score = trial.result["reports"][0]["metrics"]["loss"]
            event |= {"status": trial.result["outcome"], "score": score, "objectives": {"loss": score}}
        return event


def report(worker, trial, attempt, loss=1.0, outcome="completed", **fields):
    reports = [{"step": 0, "metrics": loss if isinstance(loss, dict) else {"loss": loss}}]
    return {"worker": worker, "trial": trial, "attempt": attempt, "outcome": outcome, "reports": reports, **fields}


class Driver:
    def __init__(self, folder, oracle=None, search=None, run="run-1", clock=None, pruner=None, data=None, **rules):
        self.clock = clock or Clock()
        about = {"run": run, "data": data or {}, "workers": 2}
        rules = Rules(search or Search(), **rules)
        self.session = Session(Location.of(folder), oracle or ListOracle(), rules, about, pruner, self.clock)
        self.chief, self.ledger = self.session.chief, self.session.chief.ledger

    def think(self, idle=0):
        while tasks := self.session.agenda.next_tasks(idle):
            for event, _ in work_through(tasks):
                self.session.agenda.done(event, 0)

    def flush(self):
        if batch := self.session.take_batch():
            self.session.write(batch)

    def ask(self, worker):
        self.chief.enrol(worker)
        self.think(idle=1)
        trial = self.chief.assign(worker)
        self.flush()
        return trial

    def finish(self, worker, *args, **fields):
        trial = self.ledger.leases[worker]
        accepted = self.chief.finish(report(worker, trial.id, len(trial.attempts), *args, **fields))
        self.think()
        self.flush()
        return accepted

    def wait(self, seconds, alive=()):
        for _ in range(int(seconds)):
            self.clock.now += 1
            self.chief.heartbeat(alive, {})
            self.chief.tick()
        self.think()
