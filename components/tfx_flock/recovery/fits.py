"""Sees every Keras `fit` in this process, of either Keras, and lets it continue from a saved epoch."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import keras
import tf_keras

from tfx_flock.storage.notes import Epoch

_log = logging.getLogger(__name__)

History: TypeAlias = keras.callbacks.History


@dataclass
class Fit:
    """One call of `model.fit` that has not started. `arguments` and `callbacks` may be changed."""

    model: keras.Model
    library: ModuleType
    arguments: dict[str, Any]
    callbacks: list[keras.callbacks.Callback]
    run: Callable[[], History]


@contextlib.contextmanager
def intercepted(handle: Callable[[Fit], History]) -> Iterator[None]:
    """`handle` stands in for each outermost `fit`, and returns its History."""
    active: list[Fit] = []

    def wrap(library: ModuleType) -> Callable[..., History]:
        original = library.Model.fit
        signature = inspect.signature(original)

        @functools.wraps(original)
        def fit(model: keras.Model, *args: object, **kwargs: object) -> History:
            call = signature.bind(model, *args, **kwargs)
            given = call.arguments.get("callbacks")
            if active or isinstance(given, library.callbacks.CallbackList):
                return original(model, *args, **kwargs)

            def run() -> History:
                call.arguments["callbacks"] = callbacks
                return original(*call.args, **call.kwargs)

            callbacks = list(given) if isinstance(given, list | tuple) else [given] if given else []
            active.append(Fit(model, library, call.arguments, callbacks, run))
            try:
                return handle(active[0])
            finally:
                active.clear()

        return fit

    originals = [(library, library.Model.fit) for library in (keras, tf_keras)]
    for library, _ in originals:
        library.Model.fit = wrap(library)
    try:
        yield
    finally:
        for library, original in originals:
            library.Model.fit = original


class Resumable:
    """Runs a fit from the epoch saved at `stem`, if any, and calls `after_epoch` for each one it trains.

    What is saved: the weights, the optimizer's state and the history. Callbacks start afresh.
    """

    def __init__(self, fit: Fit, stem: Path, after_epoch: Callable[[Epoch], None]) -> None:
        self._fit = fit
        self._weights, self._record = Path(f"{stem}.weights.h5"), Path(f"{stem}.json")
        self._after_epoch = after_epoch
        self._total = int(fit.arguments.get("epochs", 1))
        self._can_save = True
        self._latest: Epoch | None = None
        self.earlier: list[tuple[int, dict[str, float]]] = []
        """The epochs that were restored, with their logs."""
        self._epochs: list[tuple[int, dict[str, float]]] = []

    def restore(self) -> None:
        if not self._record.exists():
            return
        model, record = self._fit.model, json.loads(self._record.read_text())
        try:
            with (
                model.distribute_strategy.scope() if hasattr(model, "distribute_strategy") else contextlib.nullcontext()
            ):
                if not model.built:
                    model.build_from_config(record["build_config"])
                if hasattr(model.optimizer, "build") and not getattr(model.optimizer, "built", False):
                    model.optimizer.build(model.trainable_variables)
                model.load_weights(str(self._weights))
        except Exception as error:
            _log.warning("This fit starts from its first epoch, as its checkpoint did not load: %s", error)
            return
        self.earlier = [(epoch, logs) for epoch, logs in record["epochs"]]
        self._epochs = list(self.earlier)
        self._fit.arguments["initial_epoch"] = self._total if record["is_last"] else self.earlier[-1][0] + 1

    def run(self) -> History:
        self._fit.callbacks.append(
            self._fit.library.callbacks.LambdaCallback(on_epoch_end=self._on_epoch_end, on_train_end=self._on_train_end)
        )
        history = self._fit.run()
        if self.earlier:
            history.epoch = [epoch for epoch, _ in self.earlier] + list(history.epoch)
            for name in self.earlier[-1][1]:
                past = [logs[name] for _, logs in self.earlier if name in logs]
                history.history[name] = past + history.history.get(name, [])
        return history

    def save(self) -> bool:
        """Saves the epoch that has just ended. Under a multi-worker strategy, every worker must call it."""
        if not self._can_save or self._latest is None:
            return False
        model = self._fit.model
        try:
            self._weights.parent.mkdir(parents=True, exist_ok=True)
            model.save_weights(str(self._weights))
            record = {
                "epochs": self._epochs,
                "is_last": self._latest.is_last,
                "build_config": model.get_build_config(),
            }
            self._record.write_text(json.dumps(record, default=list))
        except (ValueError, TypeError, AttributeError, NotImplementedError, OSError) as error:
            self._can_save = False
            _log.warning("This fit cannot be checkpointed, so a restart would repeat it: %s", error)
        return self._can_save

    def _on_epoch_end(self, epoch: int, logs: dict[str, Any] | None) -> None:
        scalars = {}
        for name, value in (logs or {}).items():
            with contextlib.suppress(TypeError, ValueError):
                scalars[name] = float(value)
        self._epochs.append((epoch, scalars))
        is_last = epoch + 1 >= self._total or bool(self._fit.model.stop_training)
        self._latest = Epoch(epoch + 1, self._total, scalars, is_last)
        if not is_last:
            self._after_epoch(self._latest)

    def _on_train_end(self, _logs: object) -> None:
        # By now EarlyStopping has restored the best weights, which are the ones to save.
        if self._latest and self._latest.is_last:
            self._after_epoch(self._latest)
