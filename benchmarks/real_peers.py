"""The peers on a real task, and the retraining of a point. Each function is the whole work of one process."""

import importlib
import math
import os
import secrets
import threading
import types

import keras
import keras_tuner
import optuna

from benchmarks.workloads import dump


def _begin(config):
    """Returns the task's module. The process ends when its time is up, as neither peer stops a trial for that."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if seconds := config.get("seconds"):
        threading.Timer(seconds, os._exit, [0]).start()
    return importlib.import_module(config["task"])


def _build(task, trial):
    """The task's model, with the hyperparameters that an Optuna trial gives."""

    def number(suggest):
        return lambda name, low, high, sampling=None: suggest(name, low, high, log=sampling == "log")

    keras.backend.clear_session()
    hp = {"Choice": trial.suggest_categorical, "Int": number(trial.suggest_int), "Float": number(trial.suggest_float)}
    return task.build(types.SimpleNamespace(**hp))


def stock_search(config):
    task, is_hyperband = _begin(config), config["kind"] == "hyperband"

    class Noting(keras_tuner.Hyperband if is_hyperband else keras_tuner.RandomSearch):
        def on_epoch_end(self, trial, model, epoch, logs=None):
            values = {name: value for name, value in trial.hyperparameters.values.items() if "/" not in name}
            dump(config, "result", score=logs["val_loss"], point=values)

    options = {"max_epochs": task.PARTS, "hyperband_iterations": 99} if is_hyperband else config["options"]
    options |= {"seed": 10**6 * config["seed"], "directory": config["notes"], "max_consecutive_failed_trials": 99}
    arguments = task.fit_arguments(config, task.PARTS if is_hyperband else task.EPOCHS)
    Noting(task.build, "val_loss", **options).search(**arguments)


def optuna_search(config):
    task = _begin(config)
    arguments = task.fit_arguments(config, task.PARTS)

    def train(trial):
        scores = []

        def report(part, logs):
            if (part + 1) % (task.PARTS // task.EPOCHS) == 0:
                scores.append(logs["val_loss"])
                dump(config, "result", score=logs["val_loss"], point=trial.params)
            trial.report(logs["val_loss"], part + 1)
            if part + 1 < task.PARTS and trial.should_prune():
                raise optuna.TrialPruned

        _build(task, trial).fit(**arguments, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=report)])
        return min(scores)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
    optuna.create_study(sampler=optuna.samplers.TPESampler(seed=config["seed"]), pruner=pruner).optimize(train)


def retrain(config):
    task = _begin(config)
    for _ in range(config["runs"]):
        keras.utils.set_random_seed(secrets.randbits(31))
        model = _build(task, optuna.trial.FixedTrial(config["point"]))
        losses = model.fit(**task.fit_arguments(config)).history["val_loss"]
        dump(config, "result", score=min(filter(math.isfinite, losses), default=math.inf))
