"""An XGBoost search whose trials save their models, and a run_fn that reports the best one's error."""

import os
import types

import keras_tuner
import numpy as np
import xgboost

X = np.random.RandomState(0).normal(size=(200, 3))
Y = X[:, 0] * X[:, 1] + X[:, 2]


def error_of(model):
    return float(np.mean((model.predict(X[150:]) - Y[150:]) ** 2))


class Search(keras_tuner.GridSearch):
    def run_trial(self, trial):
        model = xgboost.XGBRegressor(max_depth=trial.hyperparameters.Int("depth", 1, 5), n_estimators=20, n_jobs=1)
        model.fit(X[:150], Y[:150]).save_model(os.path.join(self.get_trial_dir(trial.trial_id), "model.json"))
        return error_of(model)


def tuner_fn(fn_args):
    return types.SimpleNamespace(tuner=Search(directory=fn_args.working_dir), fit_kwargs={})
