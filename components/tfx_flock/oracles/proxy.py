"""The `tuner.oracle` that a worker's tuner sees: the chief, behind keras-tuner's own interface."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import keras_tuner

from tfx_flock.oracles import space
from tfx_flock.oracles.bridge import describe_objective
from tfx_flock.search.compatibility import definition, identity
from tfx_flock.search.ledger import Space
from tfx_flock.search.messages import MAX_MESSAGE_CHARACTERS, MAX_REQUEST_BYTES, encode

_Trial = keras_tuner.engine.trial.Trial
_OUTCOMES = {"COMPLETED": "completed", "FAILED": "rejected"}
_STATUSES = {"completed": "COMPLETED", "pruned": "COMPLETED", "waiting": "RUNNING", "running": "RUNNING"}
_QUIET_SECONDS = 1.0
_WAIT = {"answer": "wait"}


class Line(Protocol):
    def call(self, method: str, request: Mapping[str, Any]) -> dict[str, Any]: ...


class Retire(BaseException):
    """This worker should exit, and be replaced, although the search goes on."""


class OracleProxy:
    """Holds a trial's reports until it ends, so that an attempt counts whole or not at all.

    Attributes that only describe the search, such as `objective`, come from the worker's own oracle.
    """

    def __init__(self, local: Any, line: Line, worker: str) -> None:
        self._local, self._line, self._worker = local, line, worker
        self._parts = describe_objective(local.objective)["parts"]
        self._initial_size = len(local.hyperparameters.space)
        self._space: list[Any] = []
        self._late: dict[str, set[str]] = {}
        self._variants: Space = []
        self._reports: list[dict[str, Any]] = []
        self._must_declare = threading.Event()
        self.trial: Any = None
        self.assignment: dict[str, Any] = {}
        self.verbose = 0
        self.on_start: Callable[[], None] = lambda: None
        self.on_finish: Callable[[dict[str, Any]], None] = lambda request: None
        self.asks_ahead: Callable[[], bool] = lambda: False
        """Whether `create_trial` will follow `end_trial` at once, with no user code between them."""
        self._next: dict[str, Any] = _WAIT
        self.between_trials: Callable[[], None] = lambda: None
        self.on_stop: Callable[[], None] = lambda: None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_local":
            raise AttributeError(name)
        return getattr(self._local, name)

    def __deepcopy__(self, _memo: object) -> OracleProxy:
        """keras-tuner copies each callback, and a callback may hold the tuner."""
        return self

    @property
    def trials(self) -> dict[str, Any]:
        """Asks the chief each time."""
        known = {trial.trial_id: trial for trial in self._fetch({"all": True})}
        return {**known, self.trial.trial_id: self.trial} if self.trial else known

    def remaining_trials(self) -> int | None:
        return self._local.max_trials - len(self.trials) if self._local.max_trials else None

    def tell(self, method: str, **fields: Any) -> dict[str, Any]:
        """Calls the chief about the trial in hand."""
        lease = {
            "worker": self._worker,
            "trial": self.assignment["trial"],
            "attempt": self.assignment["attempt"],
        }
        return self._line.call(method, {**lease, **fields})

    def create_trial(self, tuner_id: str) -> Any:
        if self.assignment:
            self.between_trials()
        reply, self._next = self._next, _WAIT
        while reply["answer"] == "wait":
            reply = self._line.call("ask", {"worker": self._worker, "known_space": len(self._space)})
        if reply["answer"] == "retire":
            raise Retire
        if reply["answer"] == "stop":
            self.on_stop()
            return _Trial(self.get_space(), trial_id="", status="STOPPED")
        self._learn(reply["space"])
        self.assignment, self._reports, self._variants = reply, [], []
        self.trial = _Trial(space.container(self._space[: reply["space_size"]], reply["values"]), reply["trial"])
        if reply["declare"]:
            self._must_declare.set()
            self._declare_when_quiet(len(self.trial.hyperparameters.space))
        self.on_start()
        return self.trial

    def update_trial(self, trial_id: str, metrics: Mapping[str, Any], step: int = 0) -> Any:
        if self.trial is None or trial_id != self.trial.trial_id:
            raise ValueError(f"A worker can report only on the trial that it runs, not on {trial_id!r}.")
        if missing := set(self._parts) - set(metrics):
            raise ValueError(f"The objective {sorted(missing)} is not among the trial's metrics: {sorted(metrics)}.")
        if not 0 <= step <= 2**53:
            raise ValueError(f"update_trial(step={step!r}): the step must be a whole number from 0.")
        report = {str(name): float(value) for name, value in metrics.items()}
        self._reports.append({"step": int(step), "metrics": report})
        self._track(self.trial, self._reports[-1])
        self.declare()
        return self.trial

    def end_trial(self, trial: Any = None, status: str = "COMPLETED", trial_id: str | None = None) -> None:
        """Also takes the older form, `end_trial(trial_id, status)`."""
        if isinstance(trial, _Trial):
            status = trial.status
        else:
            trial = self.trial
        self._must_declare.clear()
        request = {
            "outcome": _OUTCOMES.get(status, "error"),
            "values": trial.hyperparameters.values,
            "reports": self._reports,
        }
        if declarations := self._declarations():
            request["declarations"] = declarations
        if trial.message:
            request["message"] = str(trial.message)[-MAX_MESSAGE_CHARACTERS:]
        self.on_finish(request)
        request = _sendable(request, {self._local.objective.name, *self._parts})
        if self.asks_ahead():
            self._next, self.trial = self.tell("finish", **request, known_space=len(self._space))["next"], None
            return
        self.tell("finish", **request)
        self.trial = None
        if request["outcome"] in ("completed", "pruned") and trial.metrics.exists(self._local.objective.name):
            # A subclass's `on_trial_end` may read the score from its own trial, as in a serial search.
            trial.score = trial.metrics.get_best_value(self._local.objective.name)
            trial.best_step = trial.metrics.get_best_step(self._local.objective.name)

    def declare(self) -> None:
        """Releases the other workers, if they wait to hear which hyperparameters this trial declares."""
        if self._must_declare.is_set():
            self._must_declare.clear()
            self.tell("declare", declarations=self._declarations())

    def update_space(self, hyperparameters: Any) -> None:
        if self.trial is not None and hyperparameters is not self.trial.hyperparameters:
            self.trial.hyperparameters.merge(hyperparameters, overwrite=False)

    def get_space(self) -> Any:
        hps = keras_tuner.HyperParameters()
        hps.merge(self._space or self._local.hyperparameters.space)
        return hps

    def get_trial(self, trial_id: str) -> Any:
        if self.trial is not None and trial_id == self.trial.trial_id:
            return self.trial
        if found := self._fetch({"trial": trial_id}):
            return found[0]
        raise KeyError(trial_id)

    def get_best_trials(self, num_trials: int = 1) -> list[Any]:
        return self._fetch({"best": num_trials or 2**31})

    def checkpoint_of(self, trial_id: str) -> str | None:
        found = self._line.call("trials", {"trial": trial_id})["trials"]
        return found[0]["checkpoint"] if found else None

    def save(self) -> None:
        """The chief's journal is the record."""

    def _learn(self, entries: Space) -> None:
        for entry in entries[max(0, self._initial_size - len(self._space)) :]:
            self._late.setdefault(entry["config"]["name"], set()).add(identity(entry) + definition(entry))
        self._space += space.from_entries(entries) if entries else []

    def notice(self, hp: Any) -> None:
        if hp.name in self._late and self.trial is not None:
            (entry,) = space.to_entries([hp])
            if (variant := identity(entry) + definition(entry)) not in self._late[hp.name]:
                self._late[hp.name].add(variant)
                self._variants.append(entry)

    def _declarations(self) -> Space:
        return space.to_entries(self.trial.hyperparameters.space[self.assignment["space_size"] :]) + self._variants

    def _declare_when_quiet(self, size: int) -> None:
        """A trial that never calls `fit` or reports gives no other sign that it has declared all it will."""

        def check() -> None:
            trial = self.trial
            if trial is None or not self._must_declare.is_set():
                return
            if 0 < len(trial.hyperparameters.space) == size:
                self.declare()
            else:
                self._declare_when_quiet(len(trial.hyperparameters.space))

        timer = threading.Timer(_QUIET_SECONDS, check)
        timer.daemon = True
        timer.start()

    def _track(self, trial: Any, report: dict[str, Any]) -> None:
        directions = {self._local.objective.name: self._local.objective.direction, **self._parts}
        for name, value in report["metrics"].items():
            if not trial.metrics.exists(name):
                trial.metrics.register(name, direction=directions.get(name))
            trial.metrics.update(name, value, step=report["step"])

    def _fetch(self, request: dict[str, Any]) -> list[Any]:
        reply = self._line.call("trials", request)
        hps, trials = space.from_entries(reply["space"]), []
        for found in reply["trials"]:
            status = _STATUSES.get(found["status"], "FAILED")
            trial = _Trial(space.container(hps, found["values"]), found["trial"], status, found["message"])
            trial.score, trial.best_step = found["score"], found["best_step"]
            for report in found["reports"]:
                self._track(trial, report)
            trials.append(trial)
        return trials


def _sendable(request: dict[str, Any], objectives: set[str]) -> dict[str, Any]:
    """The result, cut down if the chief would refuse it, as that would end the whole search."""
    limit = MAX_REQUEST_BYTES - 2**10  # The lease is yet to be added.
    try:
        if len(encode(request)) <= limit:
            return request
        reports = [
            {**r, "metrics": {k: v for k, v in r["metrics"].items() if k in objectives}} for r in request["reports"]
        ]
        if len(encode(smaller := {**request, "reports": reports})) <= limit:
            logging.getLogger(__name__).warning(
                "A trial reported over %d MB of metrics, so only its objective is kept.", MAX_REQUEST_BYTES // 2**20
            )
            return smaller
        problem = f"is over {MAX_REQUEST_BYTES // 2**20} MB. Report fewer steps, or use smaller values"
    except (TypeError, ValueError, AttributeError) as error:
        problem = f"is not JSON ({error}). Hyperparameters must be numbers, text, or lists of those"
    return {"outcome": "rejected", "message": f"The trial's result {problem}."}
