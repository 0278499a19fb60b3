"""Code with no training library, which keeps its models as files."""

import json
import os
import types

import keras_tuner
import numpy as np
import tensorflow as tf

from tests.modules import outside
from tfx_flock import training


def tuner_fn(fn_args):
    class Search(keras_tuner.GridSearch):
        def run_trial(self, trial):
            size = trial.hyperparameters.Int("size", 1, 3)
            os.makedirs(folder := os.path.join(self.get_trial_dir(trial.trial_id), "model"))
            with open(os.path.join(folder, "size.txt"), "w") as file:
                file.write(str(size))
            return abs(size - 2.0)

    return types.SimpleNamespace(tuner=Search(directory=fn_args.working_dir), fit_kwargs={})


def run_fn(fn_args):
    state, start = training.restore_checkpoint({"weights": np.zeros(2), "best": 9})
    for step in range(start, 5):
        outside.note(fn_args.custom_config, "step", step=step)
        outside.strike(fn_args.custom_config, step)
        state["weights"] += 1
        if (loss := abs(state["weights"][0] - 2)) < state["best"]:
            state["best"] = loss
            tf.io.gfile.makedirs(fn_args.serving_model_dir)
            with tf.io.gfile.GFile(os.path.join(fn_args.serving_model_dir, "result.json"), "w") as file:
                json.dump({"step": step}, file)
        training.save_checkpoint(state, step + 1)
