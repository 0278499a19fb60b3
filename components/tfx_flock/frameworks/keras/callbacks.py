"""What Keras's own callbacks keep beside their plain attributes."""

from __future__ import annotations

from concurrent import futures
from typing import TypeAlias

import keras
import tf_keras

from tfx_flock.compat.names import Keras3, TfKeras
from tfx_flock.compat.patching import patched
from tfx_flock.frameworks.keras.variables import names_for

Callback: TypeAlias = keras.callbacks.Callback


def _both(name: str) -> tuple[type[Callback], type[Callback]]:
    return getattr(keras.callbacks, name), getattr(tf_keras.callbacks, name)


ANY, BACKUPS, CSV_LOGGERS = _both("Callback"), _both("BackupAndRestore"), _both("CSVLogger")
MODEL_CHECKPOINTS = _both("ModelCheckpoint")
PROGRESS_BARS, TENSORBOARDS = _both("ProgbarLogger"), _both("TensorBoard")


def _of_this_process(callback: Callback) -> set[str]:
    """The attributes that a new process makes for itself."""
    found, names = {"model", Keras3.model.name, "params", "monitor_op"}, names_for(callback)
    if isinstance(callback, CSV_LOGGERS):
        found |= {"csv_file", "writer", "append_header"}
    if isinstance(callback, TENSORBOARDS):
        logging = (names.writers, names.summary_state, TfKeras.writes_graph, names.is_tracing, names.is_profiling)
        found |= {each.name for each in logging}
    return found


def members(callback_list: keras.callbacks.CallbackList) -> list[Callback]:
    """As the user gave them."""
    return [getattr(callback, "adapted", callback) for callback in callback_list.callbacks]


def flush(callback_list: keras.callbacks.CallbackList) -> None:
    """Waits for hooks that Keras 3 runs on other threads, and for TensorBoard's writers."""
    if isinstance(callback_list, keras.callbacks.CallbackList):
        futures.wait(Keras3.running_hooks.of(callback_list))
    for callback in members(callback_list):
        for writer in names_for(callback).writers.of(callback).values() if isinstance(callback, TENSORBOARDS) else ():
            writer.flush()


def attributes(callback: Callback) -> dict[str, object]:
    left_out = _of_this_process(callback)
    return {name: value for name, value in vars(callback).items() if name not in left_out}


def choose_direction(callback: Callback) -> None:
    """Keras 3 does this after the first epoch, and would then change the sign of a restored `min_delta`."""
    if getattr(callback, "monitor_op", True) is None:
        Keras3.choose_direction.of(callback, lambda: None)()


def close_csv(logger: Callback) -> None:
    (keras if isinstance(logger, keras.callbacks.Callback) else tf_keras).callbacks.CSVLogger.on_train_end(logger)


def reopen_csv(logger: Callback) -> None:
    with patched(logger, "append", True):
        (keras if isinstance(logger, keras.callbacks.Callback) else tf_keras).callbacks.CSVLogger.on_train_begin(logger)
