"""The user's keras-tuner `Oracle`, as the chief needs it.

A search resumes by replaying its journal into a fresh oracle. Each past suggestion is made again for
its effects, and then replaced by the values that were really tried.
"""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Sequence
from typing import Any

import keras_tuner

from tfx_flock.compat import oracle as compat
from tfx_flock.errors import ConfigError
from tfx_flock.oracles import samplers, space
from tfx_flock.search.compatibility import identity
from tfx_flock.search.journal import Event
from tfx_flock.search.ledger import Ledger, Space, Trial, TrialStatus, Values

_ORACLES = keras_tuner.oracles
_PLAIN: dict[type, type[samplers.Sampler]] = {
    _ORACLES.RandomSearchOracle: samplers.Random,
    _ORACLES.GridSearchOracle: samplers.Grid,
    _ORACLES.BayesianOptimizationOracle: samplers.Bayesian,
}
_MAX_STATE_BYTES = 2**16
_RESULT_COLUMNS = {"trial_id", "score"}
"""In a warm point beside its values, unless hyperparameters of these names replaced them."""


def is_plain(oracle: Any) -> bool:
    """Whether this is a built-in oracle whose trials never build on each other's files."""
    return type(oracle) in _PLAIN


def describe_objective(objective: Any) -> dict[str, Any]:
    parts = getattr(objective, "name_to_direction", {objective.name: objective.direction})
    return {"name": objective.name, "direction": objective.direction, "parts": dict(parts)}


class Bridge:
    """Takes over `oracle`, which nothing else may then use.

    Args:
        sampler: the name of an Optuna sampler that replaces the oracle's own choices.
        warm_points: earlier points, best first, of which `warm_count` are tried before any others.
        keep_files: whether user code may read any trial's files, so that none are ever spent.
        space_may_grow: whether the first trial may declare more hyperparameters.
    """

    def __init__(
        self,
        oracle: Any,
        sampler: str | None = None,
        warm_points: Sequence[Values] = (),
        warm_count: int = 0,
        keep_files: bool = False,
        space_may_grow: bool = False,
    ) -> None:
        self._oracle = oracle
        self._objective = describe_objective(oracle.objective)
        self._initial_space = space.to_entries(oracle.hyperparameters.space)
        self._known = len(self._initial_space)
        self._sampler = _choose_sampler(oracle, sampler, self._objective)
        self._warm, self._warm_left = list(warm_points), warm_count
        self._space_may_grow = space_may_grow
        self._tried: set[str] = set()
        self._recorded: Event | None = None
        self._was_warm = self._diverged = False
        self._last_state: str | None = None
        self._spends = type(oracle) is _ORACLES.HyperbandOracle and not keep_files
        self._holding: set[str] = set()
        compat.take_over(oracle)
        oracle.populate_space = self._populate

    def describe(self) -> dict[str, Any]:
        oracle = self._oracle
        kind = type(oracle).__name__
        if isinstance(oracle, _ORACLES.HyperbandOracle):
            kind += f"(max_epochs={oracle.max_epochs}, factor={oracle.factor})"
        signature = {"oracle": kind, "objective": self._objective, "space": self._initial_space}
        return {
            "signature": signature,
            "seed": int(oracle.seed),
            "max_trials": space.plain(oracle.max_trials),
        }

    def replay(self, events: Sequence[Event]) -> None:
        if not events:
            return
        oracle, ledger, max_trials = self._oracle, Ledger(), self._oracle.max_trials
        compat.reseed(oracle, events[0]["seed"])
        self._sampler.resumed_trials = sum(event["event"] == "proposed" for event in events)
        state = None
        for event in events:
            ledger.apply(event)
            if event["event"] == "opened":
                oracle.max_trials = event["max_trials"]  # It sets the width of trial ids.
            elif event["event"] == "proposed":
                self._recorded = event
                self._create()
            elif event["event"] == "declared":
                self.declare(event["trial"], event["declarations"])
            elif event["event"] == "settled":
                self._settle(ledger.trials[event["trial"]])
            state = event.get("state", state)
        oracle.max_trials, self._recorded = max_trials, None
        if self._diverged and state:
            state.pop("hyperband_iterations", None)  # A setting, which may have been raised.
            oracle.set_state({**oracle.get_state(), **state})
        self._growth()

    def propose(self) -> Event | None:
        trial = self._create()
        if trial is None:
            return None
        event = {
            "event": "proposed",
            "trial": trial.trial_id,
            "values": space.plain(trial.hyperparameters.values),
        }
        return {**event, **({"warm": True} if self._was_warm else {}), **self._growth(), **self._own_state()}

    def declare(self, trial_id: str, declarations: Space) -> Event:
        try:
            self._oracle.update_space(self._extend(trial_id, declarations))
        except _Unusable:
            declarations = []
        return {"event": "declared", "trial": trial_id, "declarations": declarations, **self._growth()}

    def settle(self, trial: Trial) -> Event:
        return {"event": "settled", "trial": trial.id, **self._settle(trial), **self._own_state()}

    def best_first(self, ledger: Ledger) -> list[Any]:
        """The completed trials, in the order of the oracle's own `get_best_trials`."""
        ranked = self._oracle.get_best_trials(len(self._oracle.trials))
        return [trial for trial in ranked if ledger.trials[trial.trial_id].status is TrialStatus.COMPLETED]

    def _create(self) -> Any:
        holder = f"trial-{len(self._oracle.trials)}"
        trial = self._oracle.create_trial(holder)
        self._oracle.tuner_ids.discard(holder)
        if trial.status != "RUNNING":
            return None
        if self._was_warm:
            self._warm_left -= 1
        if self._warm:
            self._tried.add(_key(trial.hyperparameters.values))
        return trial

    def _populate(self, trial_id: str) -> dict[str, Any]:
        values: Values | None
        if self._recorded:
            values, self._was_warm = dict(self._recorded["values"]), self._recorded.get("warm", False)
            if self._was_warm:
                self._sampler.impose(trial_id, values)
            elif not self._sampler.replay(trial_id, values):
                self._diverged = True
        else:
            warm = self._next_warm_point()
            values = self._sampler.suggest(trial_id) if warm is None else self._sampler.impose(trial_id, warm)
            self._was_warm = warm is not None and "tuner/trial_id" not in (values or {})
        return {"status": "IDLE" if values is None else "RUNNING", "values": values}

    def _next_warm_point(self) -> Values | None:
        hps = self._oracle.hyperparameters.space
        names = {hp.name for hp in hps}
        while self._warm and self._warm_left > 0:
            unknown = set(self._warm[0]) - names - _RESULT_COLUMNS
            if self._space_may_grow and not self._oracle.trials and unknown:
                return None  # The first trial may declare the rest.
            point = space.fit_into(hps, self._warm[0]) if names & set(self._warm[0]) else None
            if point is not None and _key(point) not in self._tried:
                return point
            self._warm.pop(0)
        return None

    def _extend(self, trial_id: str, declarations: Space) -> Any:
        """Adds what a trial declared to that trial's own space, and returns it."""
        hps = self._oracle.trials[trial_id].hyperparameters
        if declarations:
            given = {identity(entry) for entry in space.to_entries(hps.space)}
            fresh = {identity(entry): entry for entry in reversed(declarations) if identity(entry) not in given}
            try:
                added = space.from_entries([entry for entry in declarations if fresh.get(identity(entry)) is entry])
            except Exception as error:
                raise _Unusable(f"It declared a hyperparameter that the chief cannot read: {error}") from None
            hps.merge(added, overwrite=False)
            self._sampler.declared(trial_id, [hp.name for hp in added])
        return hps

    def _settle(self, record: Trial) -> dict[str, Any]:
        result, trial = record.result or {}, self._oracle.trials[record.id]
        verdict: dict[str, Any] = {"status": TrialStatus.FAILED.value}
        trial.status, trial.message = "FAILED", result.get("message")
        try:
            self._extend(record.id, result.get("declarations", [])).values = dict(record.values)
            if result["outcome"] in ("completed", "pruned"):
                self._report(record.id, result.get("reports", []))
                trial.status, verdict["status"] = "COMPLETED", result["outcome"]
        except _Unusable as error:
            verdict["message"] = str(error)
        was_scored = trial.status == "COMPLETED"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about a NaN score
            self._oracle.end_trial(trial)
        if was_scored and trial.score is not None and not math.isfinite(trial.score):
            trial.status = "FAILED"
            verdict |= {"status": TrialStatus.DIVERGED.value, "score": float(trial.score)}
        elif was_scored and (trial.status != "COMPLETED" or trial.score is None):
            verdict = {"status": TrialStatus.FAILED.value, "message": "The oracle rejected its result."}
        elif was_scored:
            parts = {name: float(trial.metrics.get_best_value(name)) for name in self._objective["parts"]}
            verdict |= {
                "score": float(trial.score),
                "best_step": space.plain(trial.best_step),
                "objectives": parts,
            }
        self._sampler.observe(record, verdict)
        return {**verdict, **self._growth(), **self._spent(record.id)}

    def _report(self, trial_id: str, reports: list[dict[str, Any]]) -> None:
        needed = {self._objective["name"], *self._objective["parts"]}
        reported = [set(report["metrics"]) for report in reports]
        if not needed <= set().union(*reported) or not all(set(self._objective["parts"]) <= r for r in reported):
            raise _Unusable(f"It did not report {sorted(needed)}.")
        for report in reports:
            self._oracle.update_trial(trial_id, report["metrics"], step=report["step"])

    def _growth(self) -> dict[str, Space]:
        hps = self._oracle.hyperparameters.space
        if len(hps) == self._known:
            return {}
        added, self._known = space.to_entries(hps[self._known :]), len(hps)
        compat.space_grew(self._oracle)
        return {"space": added}

    def _spent(self, trial_id: str) -> dict[str, list[str]]:
        if not self._spends:
            return {}
        self._holding.add(trial_id)
        spent = self._holding - compat.promotable(self._oracle)
        self._holding -= spent
        return {"spent": sorted(spent)}

    def _own_state(self) -> dict[str, Any]:
        """What a subclass adds to `get_state`. It puts right a replay that did not come out the same."""
        if not isinstance(self._sampler, samplers.Stateful):
            return {}
        common = keras_tuner.Oracle.get_state(self._oracle)
        try:
            state = space.plain({k: v for k, v in self._oracle.get_state().items() if k not in common})
        except (AttributeError, TypeError, ValueError):
            return {}
        text, previous = json.dumps(state), self._last_state
        self._last_state = text
        return {"state": state} if state and text != previous and len(text) <= _MAX_STATE_BYTES else {}


class _Unusable(Exception):
    """A trial's report cannot be given to the oracle. That fails the trial, not the search."""


def _key(values: Values) -> str:
    return json.dumps(
        {name: value for name, value in space.plain(values).items() if not name.startswith("tuner/")},
        sort_keys=True,
    )


def _choose_sampler(oracle: Any, name: str | None, objective: dict[str, Any]) -> samplers.Sampler:
    if name is None:
        return _PLAIN.get(type(oracle), samplers.Stateful)(oracle)
    if type(oracle) not in (_ORACLES.RandomSearchOracle, _ORACLES.BayesianOptimizationOracle):
        raise ConfigError(
            f"Search(sampler={name!r}) would replace the choices of {type(oracle).__name__}, which are its "
            "whole point. Drop the sampler, or use keras_tuner.RandomSearch in tuner_fn."
        )
    if name == "cmaes" and len(objective["parts"]) > 1:
        raise ConfigError("Search(sampler='cmaes') takes a single objective. Use 'nsga2' or 'tpe' for several.")
    from tfx_flock.oracles.optuna_sampler import OptunaSampler

    return OptunaSampler(oracle, name, objective["parts"])
