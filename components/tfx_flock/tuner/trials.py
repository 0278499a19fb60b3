"""What a worker adds to each trial: progress reports, pruning, and checkpoints between epochs."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import keras_tuner

from tfx_flock.compat import tuner as compat
from tfx_flock.oracles.bridge import describe_objective
from tfx_flock.oracles.proxy import OracleProxy
from tfx_flock.training import fits
from tfx_flock.tuner import progress
from tfx_flock.tuner.group import Group
from tfx_flock.tuner.trial_files import EPOCHS_FOLDER, TrialFiles


class Trials:
    def __init__(
        self, proxy: OracleProxy, files: TrialFiles, group: Group, keeps_files: bool, save_every: float
    ) -> None:
        self._proxy, self._files, self._group = proxy, files, group
        self._keeps_files, self._save_every = keeps_files, save_every
        self._objective = proxy.objective
        self.begin()

    def __deepcopy__(self, _memo: object) -> Trials:
        return self

    def begin(self) -> None:
        self._fits = self._epochs_before = 0
        self._saved_at = time.monotonic()
        self._curve: dict[int, float] = {}
        self._is_pruned = False

    def run(self, run_trial: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return run_trial(*args, **kwargs)
        except progress.TrialPruned:
            names = (self._objective.name, *describe_objective(self._objective)["parts"])
            return dict.fromkeys(names, self._best_so_far())
        except SystemExit as request:
            raise RuntimeError(f"The trial called sys.exit({request.code!r}).") from request

    def finish(self, request: dict[str, Any]) -> None:
        if request["outcome"] != "completed":
            return
        if self._is_pruned:
            request["outcome"] = "pruned"
        elif self._keeps_files and self._group.is_leader and (name := self._files.upload("final", EPOCHS_FOLDER)):
            request["checkpoint"] = name

    def report(self, step: int, value: float) -> None:
        if self._proxy.trial is not None and self._ask(step, value, is_last=False)["prune"]:
            raise progress.TrialPruned

    def fit(self, fit: fits.Fit) -> Any:
        if self._proxy.trial is None:
            return fit.run()
        if self._group.strategy and not isinstance(fit.model.distribute_strategy, type(self._group.strategy)):
            raise keras_tuner.errors.FatalValueError(
                "With Search(workers_per_trial=...), this model would be trained once on each worker. "
                "Build it in the hypermodel, or inside `with self.distribution_strategy.scope():`."
            )
        self._proxy.declare()
        stem = self._files.directory(self._proxy.trial.trial_id) / EPOCHS_FOLDER / f"fit-{self._fits}"
        self._fits += 1

        def after_epoch(epoch: fits.Epoch) -> None:
            step = self._epochs_before + epoch.done
            answer = self._ask(step, self._value(epoch.logs), epoch.is_last)
            if answer["prune"]:
                fit.model.stop_training = True
            elif answer["save"] and resumable.save():
                if self._group.is_leader:
                    self._proxy.tell("saved", checkpoint=self._files.upload(f"step{step}"))
                self._saved_at = time.monotonic()

        resumable = fits.Resumable(fit, stem, after_epoch)
        resumable.restore()
        self._recall(resumable, fit)
        history = resumable.run()
        if self._is_pruned:
            raise progress.TrialPruned
        self._epochs_before += max(history.epoch, default=-1) + 1
        return history

    def _ask(self, step: int, value: float | None, is_last: bool) -> dict[str, Any]:
        self._proxy.declare()

        def decide() -> dict[str, Any]:
            prune = value is not None and self._proxy.tell("progress", step=step, value=value, last=is_last)["prune"]
            return {
                "prune": prune,
                "save": not is_last and time.monotonic() - self._saved_at >= self._save_every,
            }

        if value is not None:
            self._curve[step] = value
        answer = self._group.agree(decide)
        self._is_pruned |= answer["prune"]
        return answer

    def _recall(self, resumable: fits.Resumable, fit: fits.Fit) -> None:
        """Takes up the restored epochs, so that a worse one cannot replace the best saved weights."""
        for epoch, logs in resumable.earlier:
            if (value := self._value(logs)) is None:
                continue
            self._curve[self._epochs_before + epoch + 1] = value
            for saver in fit.callbacks:
                if isinstance(saver, compat.SaveBestEpoch) and self._objective.better_than(value, saver.best_value):
                    saver.best_value = value

    def _value(self, logs: dict[str, float]) -> float | None:
        return float(self._objective.get_value(logs)) if self._objective.has_value(logs) else None

    def _best_so_far(self) -> float:
        best = max if self._objective.direction == "max" else min
        return best((value for value in self._curve.values() if not math.isnan(value)), default=math.nan)
