"""Runs one `fit` with hooks around its callbacks, which tell a listener and the fit's recovery how it is going."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import keras

from tfx_flock.compat.patching import wrapping
from tfx_flock.compat.table import Patches
from tfx_flock.frameworks.keras import fits
from tfx_flock.frameworks.keras.fit_recovery import FitRecovery
from tfx_flock.frameworks.keras.fits import Fit, History, Hook, numbers
from tfx_flock.frameworks.listener import FitListener, FitStopped, Step
from tfx_flock.processes import activity
from tfx_flock.recovery.checkpointer import Checkpointer
from tfx_flock.storage.notes import Epoch


class WatchedFit:
    """One `fit` that a listener follows. With a checkpointer, it also outlasts a restart.

    Each hook calls Keras's own outside of any guard, so that the user's errors are their own.
    """

    def __init__(self, fit: Fit, listener: FitListener, checkpointer: Checkpointer | None, patches: Patches) -> None:
        self._fit, self._model, self._listener, self._patches = fit, fit.model, listener, patches
        self._row = fits.patch_set_of(fit.model)
        self._undo = contextlib.ExitStack()
        self._epochs: list[Epoch] = []
        self._epoch, self._batches = fit.epochs.start, 0
        self._logs: dict[str, float] = {}
        self.recovery = FitRecovery(fit, checkpointer, patches, self._on_restored)

    def run(self) -> History:
        self._fit.on_train_begin = self._on_train_begin
        try:
            with self._undo, self.recovery:
                history = self._fit.run()
            if self._epochs and self._is_watched:
                with self._guard():
                    self._listener.on_end(self._epochs[-1])
            return history
        finally:
            if not self._is_watched:
                self._listener.on_unwatched()

    @property
    def _is_watched(self) -> bool:
        return not self._patches.problem(self._row)

    def _guard(self) -> contextlib.AbstractContextManager[None]:
        return self.recovery.guarding(self._row)

    def _on_train_begin(self, callbacks: keras.callbacks.CallbackList, original: Callable[[], None]) -> None:
        self._callbacks = callbacks
        self.recovery.before_train_begin(callbacks)
        original()
        self.recovery.after_train_begin()
        hooks: dict[str, Hook] = {
            "on_epoch_begin": self._on_epoch_begin,
            "on_epoch_end": self._on_epoch_end,
            "on_train_batch_begin": functools.partial(self._before_step, "train_function"),
            "on_test_batch_begin": functools.partial(self._before_step, "test_function"),
            "on_train_batch_end": self._after_step,
            **dict.fromkeys(("on_test_begin", "on_test_batch_end", "on_test_end"), self._unless_replaying),
        }
        with self._guard():
            # Last in the list, it sees what the others add to an epoch's logs, such as the learning rate.
            callbacks.callbacks.append(last := self._fit.library.callbacks.LambdaCallback(on_epoch_end=self._note_logs))
            self._undo.callback(lambda: last in callbacks.callbacks and callbacks.callbacks.remove(last))
            for name, hook in hooks.items():
                self._undo.enter_context(wrapping(callbacks, name, hook))

    def _note_logs(self, _epoch: int, logs: object = None) -> None:
        with self._guard():
            self._logs = numbers(logs)

    def _unless_replaying(self, original: Hook, *args: object, **kwargs: object) -> None:
        if not self.recovery.is_replaying:
            original(*args, **kwargs)

    def _on_epoch_begin(self, original: Hook, epoch: int, logs: object = None) -> None:
        self._epoch, self._batches = epoch, 0
        if self.recovery.is_replaying:
            self.recovery.replay_epoch_begin(epoch, lambda: original(epoch, logs))
        else:
            original(epoch, logs)
        self.recovery.after_epoch_begin(epoch)

    def _before_step(self, function: str, original: Hook, *args: object, **kwargs: object) -> None:
        activity.beat()
        self._unless_replaying(original, *args, **kwargs)
        self.recovery.before_step(function)

    def _after_step(self, original: Hook, batch: int, logs: object = None) -> None:
        before, self._batches = self._batches, batch + 1
        self.recovery.on_step_taken()
        if self.recovery.is_replaying:
            self.recovery.replay_step()
            return
        original(batch, logs)
        should_stop = False
        if self._epoch == self._fit.epochs.start and self._is_watched:
            with self._guard():
                total = (getattr(self._callbacks, "params", None) or {}).get("steps")
                should_stop = self._listener.on_first_epoch_step(Step(before, self._batches, total, logs))
        if should_stop:
            with contextlib.suppress(Exception):  # A callback may count on an epoch having ended.
                self._callbacks.on_train_end(numbers(logs))
            raise FitStopped
        self.recovery.after_step(self._epochs, self._batches)

    def _on_epoch_end(self, original: Hook, epoch: int, logs: object = None) -> None:
        if self.recovery.is_replaying:
            self.recovery.replay_epoch_end(epoch)
            return
        before = self._listener.digest_of_weights()
        original(epoch, logs)
        weights = [before, self._listener.digest_of_weights()] if before else []
        if not self._is_watched:
            return
        with self._guard():
            is_last = epoch + 1 >= self._fit.epochs.stop or bool(self._model.stop_training)
            self._epochs.append(Epoch(epoch + 1, self._fit.epochs.stop, self._logs, is_last, weights=weights))
            if self._listener.on_epoch(self._epochs[-1], is_restored=False):
                self._model.stop_training = True
            else:
                self.recovery.after_epoch(self._epochs)

    def _on_restored(self, epochs: list[Epoch]) -> None:
        self._epochs = list(epochs)
        with self._guard():
            for epoch in epochs:
                self._listener.on_epoch(epoch, is_restored=True)
