"""Runs a keras-tuner `Oracle` under a coordinator that keeps the record itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import keras_tuner
import numpy as np
from keras_tuner.engine.trial import Trial

from tfx_flock.compat.names import Search
from tfx_flock.compat.patching import patched

_BAYESIAN_RESTARTS = 50


def take_over(oracle: keras_tuner.Oracle) -> None:
    """Turns off what the coordinator does instead.

    Stock saving and failure counting each cost time in proportion to all trials so far, and the
    failure count raises with the oracle's lock still held.
    """
    for name in ("save", Search.save_trial.name, Search.count_failures.name):
        setattr(oracle, name, lambda *_: None)
    oracle.verbose = 0
    oracle.max_retries_per_trial = 0


def create_trial(oracle: keras_tuner.Oracle, choose: Callable[[str], Mapping[str, object] | None]) -> Trial | None:
    """Starts a trial at the values that `choose` gives for its id, unless the oracle has had enough."""

    def populate_space(trial_id: str) -> dict[str, object]:
        values = choose(trial_id)
        return {"status": "IDLE" if values is None else "RUNNING", "values": values}

    holder = f"trial-{len(oracle.trials)}"  # For the same holder, it would return the same trial.
    with patched(oracle, "populate_space", populate_space):
        trial = oracle.create_trial(holder)
    oracle.tuner_ids.discard(holder)
    return trial if trial.status == "RUNNING" else None


def reseed(oracle: keras_tuner.Oracle, seed: int) -> None:
    """An oracle given no seed draws one, and a resumed search needs the same draw."""
    if oracle.seed == seed:
        return
    oracle.seed = seed
    Search.seed_state.set_on(oracle, seed)
    if isinstance(oracle, keras_tuner.oracles.BayesianOptimizationOracle):
        Search.random_state.set_on(oracle, np.random.RandomState(seed))
    space_grew(oracle)


def space_grew(oracle: keras_tuner.Oracle) -> None:
    """The Bayesian model predicts for running trials before it refits, and fails on a new dimension."""
    if isinstance(oracle, keras_tuner.oracles.BayesianOptimizationOracle):
        oracle.gpr = Search.make_model.of(oracle)()


def skip_bayesian_suggestion(oracle: keras_tuner.Oracle) -> bool:
    """Uses up the random numbers of a suggestion without the seconds of fitting. False if none is due."""
    completed = sum(trial.status == "COMPLETED" for trial in oracle.trials.values())
    if completed < (oracle.num_initial_points or max(3 * len(oracle.hyperparameters.space), 3)):
        return False
    Search.random_state.of(oracle).uniform(size=(_BAYESIAN_RESTARTS, len(Search.free_space.of(oracle)())))
    return True


def promotable(oracle: keras_tuner.Oracle) -> set[str]:
    """The trials whose weights Hyperband may yet hand to another trial."""
    ids = {trial.hyperparameters.values.get("tuner/trial_id") for trial in oracle.ongoing_trials.values()}
    for bracket in Search.brackets.of(oracle):
        rounds = bracket["rounds"]
        for number in range(1, len(rounds)):
            if len(rounds[number]) < Search.round_size.of(oracle)(bracket["bracket_num"], number):
                ids |= {entry["id"] for entry in rounds[number - 1]} - {entry["past_id"] for entry in rounds[number]}
    return ids
