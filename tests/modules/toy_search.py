"""A search that trains nothing. `custom_config` chooses the oracle, and what goes wrong when."""

import copy
import ctypes
import os
import signal
import subprocess
import time
import types

import keras_tuner
import psutil
from witness import first_time, note, wait_for

import tfx_flock
from tfx_flock.processes import cgroups


class CountingOracle(keras_tuner.Oracle):
    """Keeps state that it never saves."""

    count = 0

    def populate_space(self, trial_id):
        self.count += 1
        return {"status": "RUNNING", "values": {"x": self.count - 1, "layers": [64, 32]}}


class ToyTuner(keras_tuner.Tuner):
    def run_trial(self, trial, config):
        x = trial.hyperparameters.Int("x", 0, config.get("high", 99))
        note(config, "started", trial=trial.trial_id, x=x, threads=os.environ.get("TF_NUM_INTRAOP_THREADS"))
        if x == config.get("lowers_limit_at"):
            (self.own_oracle if config.get("keeps_its_oracle") else self.oracle).max_trials = x + 1
        if config.get("talks"):
            print(f"x is {x}", end="")
        fault = config.get("faults", {}).get(str(x), config.get("fault"))
        time.sleep(config.get("seconds", 0))
        for step in range(1, config.get("steps", 0) + 1):
            tfx_flock.report_progress(step, x + 1 / step)
            note(config, "step", x=x, step=step)
        score = misbehave(fault, config, x) if fault else None
        note(config, "ended", trial=trial.trial_id, x=x)
        return x + 0.1 if score is None else score

    def on_trial_end(self, trial):
        super().on_trial_end(trial)
        if self.config.get("curious"):
            copy.deepcopy(self)
            best, known = self.oracle.get_best_trials(1)[0], self.oracle.trials[trial.trial_id]
            note(self.config, "seen", scores=[trial.score, known.score, best.score], remaining=self.remaining_trials)

    def on_search_end(self):
        note(self.config, "farewell", best=[trial.score for trial in self.oracle.get_best_trials(2)])


def misbehave(fault, config, x):
    if fault.endswith(" once"):
        return misbehave(fault.removesuffix(" once"), config, x) if first_time(config, f"fault-{x}") else None
    if fault == "raise":
        raise ZeroDivisionError(f"the trial with x={x} went wrong")
    if fault == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    elif fault == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "hold the GIL":
        ctypes.PyDLL(None).sleep(4)
    elif fault.startswith("leak"):
        misbehave.leaked = b"x" * 600 * 2**20
        if fault == "leak on a full machine":
            full = psutil.virtual_memory()._replace(available=0)
            psutil.virtual_memory, cgroups.memory_limits = lambda: full, list
    elif fault == "hog":
        misbehave.hoard = [b"x" * 2**24 for _ in range(256)]
    elif fault == "wait":
        wait_for(config, "go")
    elif fault == "hold":
        wait_for(config, "never")
    elif fault == "daemon":
        note(config, "daemon", child=subprocess.Popen(["sleep", "300"], start_new_session=True).pid)
        wait_for(config, "go")
    return float(fault) if fault in ("nan", "inf", "-inf") else None


def tuner_fn(fn_args):
    config = fn_args.custom_config
    note(config, "built", is_chief="/chief-" in fn_args.working_dir)
    if config.get("broken") == "raise":
        raise KeyError("tuner_fn went wrong")
    if config.get("broken") == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    hp = keras_tuner.HyperParameters()
    if not config.get("declare_late"):
        hp.Int("x", 0, config.get("high", 99))
    kinds = {
        "grid": keras_tuner.oracles.GridSearchOracle,
        "random": keras_tuner.oracles.RandomSearchOracle,
        "bayesian": keras_tuner.oracles.BayesianOptimizationOracle,
        "own": CountingOracle,
    }
    oracle = kinds[config.get("oracle", "grid")](
        objective=keras_tuner.Objective("loss", "min"),
        max_trials=config.get("trials", 6),
        hyperparameters=hp,
        seed=config.get("seed"),
        max_retries_per_trial=config.get("retries", 0),
    )
    tuner = ToyTuner(oracle, directory=config.get("directory"), overwrite=True)
    tuner.config, tuner.own_oracle = config, oracle
    return (
        tuner if config.get("broken") == "return" else types.SimpleNamespace(tuner=tuner, fit_kwargs={"config": config})
    )
