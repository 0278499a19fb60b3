"""The module file of the chaos runs. Each attempt has a score of its own, so each can be told apart."""

import json
import os
import random
import time
import types

import keras_tuner


def note(config, kind, **fields):
    with open(os.path.join(config["notes"], f"{kind}.jsonl"), "a") as file:
        file.write(json.dumps({"pid": os.getpid(), **fields}) + "\n")


class ChaosTuner(keras_tuner.Tuner):
    def on_search_begin(self):
        tell = self.oracle.tell

        def witnessed(method, **fields):
            reply = tell(method, **fields)
            if "accepted" in reply:
                kind = "acknowledged" if reply["accepted"] else "refused"
                note(self.config, kind, trial=self.oracle.assignment["trial"], score=self.score)
            return reply

        self.oracle.tell = witnessed

    def run_trial(self, trial, **_):
        time.sleep(random.uniform(0.05, 0.5))
        self.score = random.SystemRandom().random()
        return self.score


def tuner_fn(fn_args):
    config, hp, oracles = fn_args.custom_config, keras_tuner.HyperParameters(), keras_tuner.oracles
    note(config, "process", role="chief" if "/chief-" in fn_args.working_dir else "worker")
    hp.Int("x", 1, config["trials"])
    common = {"objective": keras_tuner.Objective("loss", "min"), "hyperparameters": hp}
    is_grid = config["oracle"] == "grid"
    tuner = ChaosTuner(
        oracles.GridSearchOracle(**common) if is_grid else oracles.RandomSearchOracle(**common, max_trials=9999)
    )
    tuner.config = config
    return types.SimpleNamespace(tuner=tuner, fit_kwargs={})
