"""Runs a keras-tuner `Oracle` under a chief that keeps the record itself."""

from __future__ import annotations

from typing import Any

import keras_tuner
import numpy as np

_BAYESIAN_RESTARTS = 50


def take_over(oracle: Any) -> None:
    """Turns off what the chief does instead.

    Stock saving and failure counting each cost time in proportion to all trials so far, and the
    failure count raises with the oracle's lock still held.
    """
    for name in ("save", "_save_trial", "_check_consecutive_failures"):
        setattr(oracle, name, lambda *_: None)
    oracle.verbose = 0
    oracle.max_retries_per_trial = 0


def reseed(oracle: Any, seed: int) -> None:
    """An oracle given no seed draws one, and a resumed search needs the same draw."""
    if oracle.seed == seed:
        return
    oracle.seed = oracle._seed_state = seed
    if isinstance(oracle, keras_tuner.oracles.BayesianOptimizationOracle):
        oracle._random_state = np.random.RandomState(seed)
    space_grew(oracle)


def space_grew(oracle: Any) -> None:
    """The Bayesian model predicts for running trials before it refits, and fails on a new dimension."""
    if isinstance(oracle, keras_tuner.oracles.BayesianOptimizationOracle):
        oracle.gpr = oracle._make_gpr()


def skip_bayesian_suggestion(oracle: Any) -> bool:
    """Uses up the random numbers of a suggestion without the seconds of fitting. False if none is due."""
    completed = sum(trial.status == "COMPLETED" for trial in oracle.trials.values())
    if completed < (oracle.num_initial_points or max(3 * len(oracle.hyperparameters.space), 3)):
        return False
    oracle._random_state.uniform(size=(_BAYESIAN_RESTARTS, len(oracle._nonfixed_space())))
    return True


def promotable(oracle: Any) -> set[str]:
    """The trials whose weights Hyperband may yet hand to another trial."""
    ids = {trial.hyperparameters.values.get("tuner/trial_id") for trial in oracle.ongoing_trials.values()}
    for bracket in oracle._brackets:
        rounds = bracket["rounds"]
        for number in range(1, len(rounds)):
            if len(rounds[number]) < oracle._get_size(bracket["bracket_num"], number):
                ids |= {entry["id"] for entry in rounds[number - 1]} - {entry["past_id"] for entry in rounds[number]}
    return ids
