"""Calls the user's `tuner_fn`, and checks what it returns."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras_tuner
from tfx.components.trainer import fn_args_utils

from tfx_flock.compat import hyperparameters
from tfx_flock.compat import tuner as compat
from tfx_flock.errors import ConfigError
from tfx_flock.oracles import bridge
from tfx_flock.steps import user_code
from tfx_flock.steps.task import Task

_BUILT_IN = (
    keras_tuner.Tuner,
    keras_tuner.RandomSearch,
    keras_tuner.GridSearch,
    keras_tuner.BayesianOptimization,
    keras_tuner.Hyperband,
)


@dataclass(frozen=True)
class UserTuner:
    tuner: Any
    fit_kwargs: Mapping[str, Any]

    @property
    def is_built_in(self) -> bool:
        """A subclass may read any trial's files at any time."""
        return type(self.tuner) in _BUILT_IN

    @property
    def needs_files(self) -> bool:
        return not self.is_built_in or not bridge.is_plain(self.tuner.oracle)

    @property
    def space_may_grow(self) -> bool:
        """Whether the first trial may declare hyperparameters that the next ones should wait for."""
        oracle, hypermodel = self.tuner.oracle, self.tuner.hypermodel
        if (
            type(oracle) is keras_tuner.oracles.GridSearchOracle
            and oracle.hyperparameters.space
            and not oracle.max_trials
        ):
            return False  # A whole grid fills in whatever its first trials missed, so they need not wait.
        has_own_fit = hypermodel is None or type(hypermodel).fit is not keras_tuner.HyperModel.fit
        has_own_trial = type(self.tuner).run_trial not in (
            keras_tuner.Tuner.run_trial,
            keras_tuner.Hyperband.run_trial,
        )
        return bool(oracle.allow_new_entries and oracle.tune_new_entries and (has_own_fit or has_own_trial))


def build(task: Task) -> UserTuner:
    for name in [name for name in os.environ if name.startswith("KERASTUNER_")]:
        del os.environ[name]  # They would start keras-tuner's own server or client.
    working_dir = os.path.join(task.scratch, "work")
    os.makedirs(working_dir)
    properties = task.invocation.properties
    fn_args = fn_args_utils.get_common_fn_args(task.artifacts()[0], properties, working_dir)
    with compat.confined_to(working_dir), hyperparameters.repeatable_discovery():
        return checked(user_code.function(properties, "tuner_fn")(fn_args))


def checked(result: Any) -> UserTuner:
    tuner, fit_kwargs = getattr(result, "tuner", None), getattr(result, "fit_kwargs", None)
    if not isinstance(tuner, compat.BaseTuner) or not isinstance(fit_kwargs, Mapping):
        raise ConfigError(
            f"tuner_fn returned {repr(result)[:200]}. It must return "
            "TunerFnResult(tuner=<a keras_tuner tuner>, fit_kwargs=<a dict>)."
        )
    return UserTuner(tuner, fit_kwargs)
