"""Calls the user's `tuner_fn`, and checks what it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import keras_tuner
from keras_tuner.engine.base_tuner import BaseTuner

from tfx_flock import jsonable
from tfx_flock.compat import hyperparameters, table, trainer_args
from tfx_flock.compat import tuner as compat
from tfx_flock.compat.patching import wrapping
from tfx_flock.errors import ConfigError
from tfx_flock.frameworks.keras import facts, random_state
from tfx_flock.jsonable import JsonObject
from tfx_flock.processes.children import environment
from tfx_flock.recovery.checkpointer import Code
from tfx_flock.recovery.fingerprint import Fingerprint
from tfx_flock.runtime import user_code
from tfx_flock.runtime.program import Context
from tfx_flock.schedulers import samplers
from tfx_flock.storage.invocation import SearchPlan

_BUILT_IN = (
    keras_tuner.Tuner,
    keras_tuner.RandomSearch,
    keras_tuner.GridSearch,
    keras_tuner.BayesianOptimization,
    keras_tuner.Hyperband,
)

_NO_CODE = Code("")


class SearchesElsewhere(BaseException):
    """Unwinds a search that must be serial, in each process but the one that may run it."""


@dataclass(frozen=True)
class UserTuner:
    """What the user's `tuner_fn` has returned."""

    tuner: keras_tuner.Tuner
    fit_kwargs: Mapping[str, object]
    is_serial: bool = False
    """Whether one worker runs the whole search as the stock Tuner would, as when `tuner_fn` has called `search()`."""
    code: Code = _NO_CODE

    def overrides(self, *methods: str) -> bool:
        found = ((getattr(self.tuner, name), getattr(BaseTuner, name)) for name in methods)
        return any(getattr(own, "__func__", own) is not stock for own, stock in found)

    def chosen_hyperparameters(self) -> JsonObject | None:
        """If the tuner has a rule of its own for which are best."""
        if not self.overrides("get_best_hyperparameters"):
            return None
        return jsonable.plain(dict(self.tuner.get_best_hyperparameters()[0].get_config()))

    def data_fingerprint(self, context: Context[SearchPlan]) -> Fingerprint:
        """Empty where a single process trains, as there is then nothing to compare."""
        if context.plan.parallel_trials * context.plan.settings.workers_per_trial > 1:
            with context.patches.guarding(table.SAME_DRAWS):
                return facts.of_data(self.fit_kwargs)
        return Fingerprint()

    @property
    def has_closing_work(self) -> bool:
        """Whether the user's code runs after the last trial."""
        return self.overrides("on_search_end", "search", "get_best_hyperparameters")

    @property
    def has_own_ranking(self) -> bool:
        kind, stock = type(self.tuner.oracle), keras_tuner.Oracle
        return any(getattr(kind, name) is not getattr(stock, name) for name in ("score_trial", "get_best_trials"))

    @property
    def is_built_in(self) -> bool:
        """A subclass may read any trial's files at any time."""
        return type(self.tuner) in _BUILT_IN

    @property
    def needs_files(self) -> bool:
        return not self.is_built_in or not samplers.has_independent_trials(self.tuner.oracle)

    @property
    def space_may_grow(self) -> bool:
        """Whether the first trial may declare hyperparameters that the next ones should wait for."""
        oracle = self.tuner.oracle
        if (
            type(oracle) is keras_tuner.oracles.GridSearchOracle
            and oracle.hyperparameters.space
            and not oracle.max_trials
        ):
            return False  # A whole grid fills in whatever its first trials missed, so they need not wait.
        return bool(oracle.allow_new_entries and oracle.tune_new_entries and self.has_own_trials)

    @property
    def has_own_trials(self) -> bool:
        """Whether the user's code trains and scores a trial, and not keras-tuner's."""
        hypermodel = self.tuner.hypermodel
        has_own_fit = hypermodel is None or type(hypermodel).fit is not keras_tuner.HyperModel.fit
        stock = (keras_tuner.Tuner.run_trial, keras_tuner.Hyperband.run_trial)
        return has_own_fit or type(self.tuner).run_trial not in stock


def build(context: Context[SearchPlan], may_search: bool = False, own_draws: str = "") -> UserTuner:
    """Patches keras-tuner, and calls `tuner_fn`.

    Raises SearchesElsewhere if the search must be serial, unless `may_search`. `own_draws` seeds the trials.
    """
    if context.is_in_process:
        return _build(context, may_search)
    context.patches.install(table.SAME_DRAWS)
    with random_state.drawing_alike(context.plan.draws, own_draws):
        return _build(context, may_search)


def _build(context: Context[SearchPlan], may_search: bool) -> UserTuner:
    # These variables would start keras-tuner's own server or client.
    context.patches.enter_context(environment({name: None for name in os.environ if name.startswith("KERASTUNER_")}))
    context.patches.install(table.TF_KERAS_SEARCH)
    context.patches.install(table.ENDLESS_DATA)
    if not ((is_patched := context.patches.install(table.SEARCH)) or may_search):
        raise SearchesElsewhere
    working_dir = os.path.join(context.scratch, "work")
    os.makedirs(working_dir)
    properties = context.invocation.properties
    fn_args = trainer_args.for_tuner_fn(context.inputs(), properties, working_dir)
    # Stock TFX gives these older names to `run_fn` alone, and helpers that both functions call read them.
    fn_args.schema_file, fn_args.transform_output = fn_args.schema_path, fn_args.transform_graph_path
    searches = []

    def search(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if not may_search:
            raise SearchesElsewhere
        searches.append(original)
        context.run.announce(
            "serial",
            "WARNING: tuner_fn called tuner.search() itself, so the search was NOT PARALLEL. It has no journal or "
            "report, and Search's settings and warm_start had no effect. Remove the call: the Tuner makes it, with "
            "fit_kwargs.",
        )
        with hyperparameters.mended():
            return original(*args, **kwargs)

    tuner_fn = user_code.function(context, "tuner_fn")
    if not is_patched:
        return checked(tuner_fn.call(fn_args), is_serial=True)
    with (
        compat.confined_to(working_dir),
        hyperparameters.repeatable_discovery(),
        wrapping(BaseTuner, "search", search),
    ):
        result = tuner_fn.call(fn_args)
    user = checked(result, bool(searches), tuner_fn.code)
    if context.plan.settings.budget and not user.is_serial:
        if not samplers.has_independent_trials(user.tuner.oracle):
            raise ConfigError(
                f"Search(budget=...) cannot be used with {type(user.tuner.oracle).__name__}, which plans its own "
                "trials. Drop the budget, or use RandomSearch, GridSearch or BayesianOptimization in tuner_fn."
            )
        user.tuner.oracle.max_trials = None
    return user


def checked(result: object, is_serial: bool = False, code: Code = _NO_CODE) -> UserTuner:
    tuner, fit_kwargs = getattr(result, "tuner", None), getattr(result, "fit_kwargs", None)
    if not isinstance(tuner, BaseTuner) or not isinstance(fit_kwargs, Mapping):
        raise ConfigError(
            f"tuner_fn returned {repr(result)[:200]}. It must return "
            "TunerFnResult(tuner=<a keras_tuner tuner>, fit_kwargs=<a dict>)."
        )
    return UserTuner(tuner, fit_kwargs, is_serial, code)
