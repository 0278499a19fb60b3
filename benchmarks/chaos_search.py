"""The module file of the chaos runs. Each attempt has a score of its own, so each can be told apart."""

import json
import os
import random
import time
import types

import keras_tuner

from tfx_flock.search.client import Client
from tfx_flock.search.messages import Finish


def note(config, kind, **fields):
    with open(os.path.join(config["notes"], f"{kind}.jsonl"), "a") as file:
        file.write(json.dumps({"pid": os.getpid(), **fields}) + "\n")


class ChaosTuner(keras_tuner.Tuner):
    def on_search_begin(self):
        call = Client.call

        def witnessed(client, request, **options):
            reply = call(client, request, **options)
            if isinstance(request, Finish):
                note(
                    self.config, "acknowledged" if reply.accepted else "refused", trial=request.trial, score=self.score
                )
            return reply

        Client.call = witnessed

    def run_trial(self, trial, **_):
        time.sleep(random.uniform(0.05, 0.5))
        self.score = random.SystemRandom().random()
        return self.score


def tuner_fn(fn_args):
    config, hp, oracles = fn_args.custom_config, keras_tuner.HyperParameters(), keras_tuner.oracles
    note(config, "process", role="coordinator" if "/chief-" in fn_args.working_dir else "worker")
    hp.Int("x", 1, config["trials"])
    common = {"objective": keras_tuner.Objective("loss", "min"), "hyperparameters": hp}
    is_grid = config["oracle"] == "grid"
    tuner = ChaosTuner(
        oracles.GridSearchOracle(**common) if is_grid else oracles.RandomSearchOracle(**common, max_trials=9999)
    )
    tuner.config = config
    return types.SimpleNamespace(tuner=tuner, fit_kwargs={})
