"""The rules of a search: leases, retries and budgets. No I/O, no threads, and an injected clock.

Every change is an event, applied to the ledger and left in `outbox`. The caller must make the outbox
durable before it passes on an assignment or an acknowledgement.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tfx_flock.search.compatibility import InheritedSpace
from tfx_flock.search.interfaces import Pruner
from tfx_flock.search.journal import Event
from tfx_flock.search.ledger import Ledger, Space, Trial, TrialStatus
from tfx_flock.search.workers import Workers
from tfx_flock.settings.work import Search

MAX_LOST_LEASES = 20
"""Pre-emption is not the trial's fault, but a trial that always takes its machine down must end too."""

_BEATS_PER_SECOND = 50


def beat_interval(workers: int, lease_timeout: float) -> float:
    """A crowd beats less often, or the chief would do little else. Each lease still sees five beats."""
    return min(max(1.0, workers / _BEATS_PER_SECOND), lease_timeout / 5)


@dataclass(frozen=True)
class Rules:
    search: Search
    max_retries: int = 0
    max_consecutive_errors: int | None = 3
    space_may_grow: bool = False


@dataclass(frozen=True)
class Doom:
    """The trial at which too many have failed."""

    trial: Trial
    reason: str
    error: str


class Chief:
    def __init__(
        self,
        history: list[Event],
        opened: Event,
        rules: Rules,
        clock: Callable[[], float],
        pruner: Pruner | None = None,
    ) -> None:
        self.ledger = Ledger(history)
        self.workers = Workers(clock)
        self.outbox: list[Event] = []
        self.declarations: list[tuple[str, Space]] = []
        """What running trials have declared and the oracle has yet to hear."""
        self.rules = rules
        self.doom: Doom | None = None
        self._clock = clock
        self._pruner = pruner
        self._inherited = InheritedSpace(history, self.ledger, opened["run"])
        self._last_work = self._last_tick = self._up_since = clock()
        self._space_revealed = any(event["event"] in ("declared", "settled") for event in history)
        for event in history if pruner else ():
            self._teach_pruner(event)
        self.record({"event": "opened", **opened})
        for worker in self.ledger.leases:
            self.workers.enrol(worker)
        self._check_results()

    @property
    def awaits_space(self) -> bool:
        """Whether the first trial may still declare hyperparameters that later ones should vary."""
        return self.rules.space_may_grow and bool(self.ledger.trials) and not self._space_revealed

    @property
    def beat_interval(self) -> float:
        return beat_interval(len(self.workers), self.rules.search.lease_timeout)

    def record(self, event: Event) -> None:
        event["time"] = self._clock()
        self.ledger.apply(event)
        self.outbox.append(event)
        if event["event"] in ("declared", "settled"):
            self._space_revealed = True
        if event["event"] == "settled":
            self._teach_pruner(event)
            self._check_results(event["status"] in (TrialStatus.FAILED, TrialStatus.DIVERGED))

    def enrol(self, worker: str) -> bool:
        """False for a worker that has been replaced, or reported dead."""
        if self.workers.is_retired(worker):
            return False
        if replaced := self.workers.enrol(worker):
            self._lose(replaced, "lost", "its replica was restarted")
        return True

    def assign(self, worker: str) -> Trial | None:
        """The trial that an enrolled worker is to run: the one it holds, or else the next that waits."""
        self._last_work = self._clock()
        if worker not in self.ledger.leases and self.ledger.waiting and not self.ledger.ended:
            trial = next(iter(self.ledger.waiting.values()))
            self.record({"event": "started", "trial": trial.id, "attempt": len(trial.attempts) + 1, "worker": worker})
        return self.ledger.leases.get(worker)

    def declare(self, request: Mapping[str, Any]) -> None:
        if (trial := self._held(request)) and self._accepts(request["declarations"]):
            self.declarations.append((trial.id, request["declarations"]))

    def progress(self, request: Mapping[str, Any]) -> bool:
        """Returns whether the trial should stop here."""
        trial = self._held(request)
        if trial is None:
            return True
        step, value = request["step"], request["value"]
        self.record({"event": "progress", "trial": trial.id, "step": step, "value": value})
        return bool(self._pruner and self._pruner.should_prune(trial.id, step, value)) and not request["last"]

    def saved(self, request: Mapping[str, Any]) -> None:
        if trial := self._held(request):
            self.record({"event": "saved", "trial": trial.id, "checkpoint": request["checkpoint"]})

    def finish(self, request: Mapping[str, Any]) -> bool:
        """Takes a result once. Returns whether this attempt's report counts, however often it is sent."""
        trial = self._held(request)
        if trial is None:
            known = self.ledger.trials.get(request["trial"])
            return known is not None and any(
                (number, a.worker, a.outcome) == (request["attempt"], request["worker"], request["outcome"])
                for number, a in enumerate(known.attempts, 1)
            )
        if not self._accepts(request.get("declarations", ())):
            return False
        fields = {k: request[k] for k in ("values", "declarations", "reports", "message", "checkpoint") if k in request}
        retry = request["outcome"] == "error" and trial.count("error") < self.rules.max_retries
        self._finish(trial, request["outcome"], retry, **fields)
        return True

    def heartbeat(self, alive: Iterable[str], dead: Mapping[str, str]) -> list[str]:
        """Renews leases. Returns the living workers that should be killed, as their trial is void."""
        for worker, cause in dead.items():
            self._lose(worker, "crashed", f"its worker {cause}")
            self.workers.retire(worker)
        for worker in (alive := list(alive)):
            self.workers.hear(worker)
        return [worker for worker in alive if worker in self.workers.revoked]

    def leave(self, worker: str) -> None:
        self._lose(worker, "lost", "its worker left")
        self.workers.retire(worker)

    def tick(self) -> None:
        """Applies the deadlines. Call it several times in each lease."""
        now, search = self._clock(), self.rules.search
        if now - self._last_tick > search.lease_timeout / 2:
            self.workers.hear_all()  # The silence was this chief's own.
            self._up_since = self._last_work = now
        self._last_tick = now
        for worker, trial in list(self.ledger.leases.items()):
            self._last_work = now
            if self.workers.silence(worker) > search.lease_timeout:
                self._lose(worker, "lost", f"its worker was silent for {search.lease_timeout:g} s")
            elif search.trial_timeout and now - max(trial.attempts[-1].started, self._up_since) > search.trial_timeout:
                self._lose(worker, "timed_out", f"it ran past trial_timeout={search.trial_timeout:g} s")
        if search.timeout and now - self.ledger.run_started >= search.timeout:
            self.end("timeout")
        elif now - self._last_work > search.startup_timeout:
            self.end(
                "no_workers",
                f"No worker has asked for a trial for {search.startup_timeout:g} s. "
                "Read the workers' logs, or raise Search(startup_timeout=...).",
            )

    def end(self, reason: str, error: str | None = None) -> None:
        """Ends the search. Trials in flight are left for a later run to take up."""
        if self.ledger.ended:
            return
        for worker in list(self.ledger.leases):
            self._lose(worker, "interrupted", "the search ended")
        self.record({"event": "ended", "reason": reason, "error": error})

    def failure(self) -> str | None:
        """Why the ended search has no result to publish."""
        ledger = self.ledger
        error = (ledger.ended or {}).get("error")
        if not error and ledger.best is None:
            counts = ", ".join(f"{count} {status.value}" for status, count in ledger.counts.items() if count)
            error = f"No trial completed ({counts or 'none was proposed'})."
            if ledger.ended and ledger.ended["reason"] == "timeout":
                error += " Raise Search(timeout=...)."
        if error and ledger.last_failure:
            error += f"\nThe last to fail was trial {ledger.last_failure.id}:\n{ledger.last_failure.message}"
        return error

    def _held(self, request: Mapping[str, Any]) -> Trial | None:
        self.workers.hear(request["worker"])
        trial = self.ledger.leases.get(request["worker"])
        return trial if trial and (trial.id, len(trial.attempts)) == (request["trial"], request["attempt"]) else None

    def _accepts(self, declarations: Space) -> bool:
        if refusal := self._inherited.refusal(declarations):
            self.end("changed_space", refusal)
        return not refusal

    def _lose(self, worker: str, outcome: str, cause: str) -> None:
        if (trial := self.ledger.leases.get(worker)) is None:
            return
        self.workers.revoked.add(worker)
        limits = {"crashed": self.rules.search.max_crashes_per_trial, "lost": MAX_LOST_LEASES, "timed_out": 1}
        retry = trial.count(outcome) + 1 < limits.get(outcome, math.inf)
        self._finish(trial, outcome, retry, message=f"Attempt {len(trial.attempts)} ended because {cause}.")

    def _finish(self, trial: Trial, outcome: str, retry: bool, **fields: Any) -> None:
        event = {"event": "finished", "trial": trial.id, "attempt": len(trial.attempts), "outcome": outcome}
        self.record({**event, "retry": retry, **fields})

    def _teach_pruner(self, event: Event) -> None:
        if self._pruner and event["event"] == "progress":
            self._pruner.should_prune(event["trial"], event["step"], event["value"])
        elif self._pruner and event["event"] == "settled":
            self._pruner.forget(event["trial"], event["status"] == TrialStatus.COMPLETED)

    def _check_results(self, may_have_failed: bool = True) -> None:
        ledger, target = self.ledger, self.rules.search.target_score
        best = ledger.best.score if ledger.best else None
        if may_have_failed:
            self.doom = self._find_doom()
        if target is not None and best is not None and not ledger.is_better(target, best):
            self.end("target_score")
        # An earlier trial may yet reach the target, and a serial search would have stopped there.
        elif self.doom and (target is None or ledger.is_settled_before(self.doom.trial)):
            self.end(self.doom.reason, self.doom.error)

    def _find_doom(self) -> Doom | None:
        failures, allowed = self.ledger.run_failures, self.rules.search.max_failed_trials
        if allowed is not None and len(failures) > allowed:
            error = f"{len(failures)} trials failed, and Search allows max_failed_trials={allowed}."
            return Doom(failures[allowed], "max_failed_trials", error)
        if (limit := self.rules.max_consecutive_errors) and (last := self.ledger.last_of_errors_in_a_row(limit)):
            error = f"{limit} trials in a row raised, which is the tuner's max_consecutive_failed_trials."
            return Doom(last, "consecutive_failures", error)
        return None
