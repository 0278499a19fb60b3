"""A scheduler that keeps the user's keras-tuner `Oracle` up to date, and takes its points from a `Sampler`.

A search resumes by replaying its journal into a fresh oracle. Each past suggestion is made again for
its effects, and then replaced by the values that were really tried.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import keras_tuner

from tfx_flock import jsonable
from tfx_flock.compat import oracle as compat
from tfx_flock.schedulers import scoring, space
from tfx_flock.schedulers.first_points import FirstPoints
from tfx_flock.schedulers.samplers import Sampler
from tfx_flock.schedulers.warm_start import WarmStart
from tfx_flock.search import events
from tfx_flock.search.events import Event
from tfx_flock.search.ledger import Ledger, Trial
from tfx_flock.search.scheduler import Decision, Description
from tfx_flock.search.space import Space, Values


class _Unreadable(Exception):
    """A declared hyperparameter that the coordinator cannot read."""


class OracleScheduler:
    """The scheduler around the user's oracle. It stops no trial. Nothing else may change `oracle` afterwards."""

    def __init__(
        self, oracle: keras_tuner.Oracle, sampler: Sampler, first: FirstPoints, warm_start: WarmStart, keeps_files: bool
    ) -> None:
        first.check(oracle)
        self._first = first
        self._oracle, self._sampler, self._warm_start, self._keeps_files = oracle, sampler, warm_start, keeps_files
        self._objective = space.describe_objective(oracle.objective)
        self._initial_space = space.to_declarations(oracle.hyperparameters.space)
        self._known = len(self._initial_space)
        compat.take_over(oracle)

    def describe(self) -> Description:
        oracle = self._oracle
        kind = type(oracle).__name__
        if isinstance(oracle, keras_tuner.oracles.HyperbandOracle):
            kind += f"(max_epochs={oracle.max_epochs}, factor={oracle.factor})"
        return Description(
            kind, self._objective, self._initial_space, int(oracle.seed), jsonable.plain(oracle.max_trials)
        )

    def replay(self, history: Sequence[Event]) -> None:
        oracle, ledger, max_trials, state = self._oracle, Ledger(), self._oracle.max_trials, None
        self._sampler.before_replay(sum(isinstance(event, events.Proposed) for event in history))
        for event in history:
            match event:
                case events.Opened() if ledger.is_empty:
                    compat.reseed(oracle, event.seed)
                case events.Proposed():
                    compat.create_trial(oracle, functools.partial(self._repeat, event))
                    self._on_proposed(event.values, event.warm)
                case events.Declared():
                    self.on_declared(event.trial, event.declarations)
                case events.Progressed():
                    self._sampler.on_progress(event)
                case events.Settled():
                    self._settle(ledger.trials[event.trial])
            if isinstance(event, events.Proposed | events.Settled):
                state = event.state or state
            ledger.apply(event)
            oracle.max_trials = ledger.limit("max_trials")  # It sets the width of trial ids.
        oracle.max_trials = max_trials
        self._sampler.after_replay(state)
        self._growth()

    def suggest(self) -> events.Proposed | None:
        warm = self._first.next_point(self._oracle) or self._warm_start.next_point(self._oracle)
        choose: Callable[[str], Values | None] = self._sampler.suggest
        if warm is not None:
            choose = functools.partial(self._sampler.impose, values=warm)
        trial = compat.create_trial(self._oracle, choose)
        if trial is None:
            return None
        values = jsonable.plain(trial.hyperparameters.values)
        is_warm = warm is not None and "tuner/trial_id" not in values  # Hyperband may have promoted a trial instead.
        return events.Proposed(
            trial=trial.trial_id,
            values=values,
            warm=is_warm,
            is_incumbent=self._on_proposed(values, is_warm),
            space=self._growth(),
            state=self._sampler.changed_state(),
        )

    def extend(self, max_trials: int) -> events.Extended:
        self._oracle.max_trials = max_trials
        return events.Extended(limit="max_trials", value=max_trials)

    def on_declared(self, trial_id: str, declarations: Space) -> events.Declared:
        try:
            self._oracle.update_space(self._extend(trial_id, declarations))
        except _Unreadable:
            declarations = []
        return events.Declared(trial=trial_id, declarations=declarations, space=self._growth())

    def on_progress(self, progress: events.Progressed) -> Decision:
        self._sampler.on_progress(progress)
        return Decision.CONTINUE

    def on_result(self, trial: Trial) -> events.Settled:
        if trial.repeats and trial.result:
            return scoring.settle_apart(self._oracle, self._objective, trial.result, trial.values)
        settled = self._settle(trial)
        settled.state = self._sampler.changed_state()
        return settled

    def _on_proposed(self, values: Values, is_given: bool) -> bool:
        """Returns whether these values won the earlier search."""
        is_users = self._first.on_proposed(self._oracle, values, is_given)
        self._warm_start.on_proposed(values, is_given and not is_users)
        return self._warm_start.is_winner(self._oracle, values)

    def _repeat(self, event: events.Proposed, trial_id: str) -> Values:
        (self._sampler.impose if event.warm else self._sampler.replay)(trial_id, dict(event.values))
        return dict(event.values)

    def _settle(self, trial: Trial) -> events.Settled:
        assert trial.result is not None
        problem = None
        try:
            hps = self._extend(trial.id, trial.result.declarations)
            hps.values = dict(trial.values)
            if trial.result.values is None:
                # It ran with the default of each that it was not given. keras-tuner would record a random value.
                hps.values |= space.walk(hps.space, lambda _, hp: trial.values.get(hp.name, hp.default))
        except _Unreadable as error:
            problem = f"It declared a hyperparameter that the coordinator cannot read: {error}"
        settled = scoring.settle(self._oracle, self._objective, trial.result, problem)
        self._sampler.on_result(trial, settled)
        settled.space, settled.spent = self._growth(), [] if self._keeps_files else self._sampler.spent(trial.id)
        return settled

    def _extend(self, trial_id: str, declarations: Space) -> keras_tuner.HyperParameters:
        """Adds what a trial declared to that trial's own space, and returns it."""
        hps = self._oracle.trials[trial_id].hyperparameters
        if declarations:
            given = {entry.identity for entry in space.to_declarations(hps.space)}
            fresh = {entry.identity: entry for entry in reversed(declarations) if entry.identity not in given}
            try:
                added = space.from_declarations([entry for entry in declarations if fresh.get(entry.identity) is entry])
            except Exception as error:
                raise _Unreadable(error) from None
            hps.merge(added, overwrite=False)
            self._sampler.on_declared(trial_id, [hp.name for hp in added])
        return hps

    def _growth(self) -> Space:
        """The hyperparameters that the oracle has learnt since the last call."""
        hps = self._oracle.hyperparameters.space
        added, self._known = space.to_declarations(hps[self._known :]), len(hps)
        if added:
            compat.space_grew(self._oracle)
        return added
