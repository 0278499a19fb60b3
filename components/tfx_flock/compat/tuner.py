"""The changes to keras-tuner's `Tuner` that the patch set `search` makes."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from typing import Any

from keras_tuner.engine.base_tuner import BaseTuner

from tfx_flock.compat import hyperparameters
from tfx_flock.compat.names import Search
from tfx_flock.compat.patching import Patch, wrapping
from tfx_flock.compat.table import Patches


def install(_patches: Patches) -> Patch:
    """The part that holds for the whole process. The others hold during `tuner_fn`, or during the trials."""
    return hyperparameters.mended()


def confined_to(directory: str) -> Patch:
    """Tuners built inside use `directory`, whatever they were given.

    The constructor deletes or reloads its directory, so moving a tuner afterwards is too late.
    """
    numbers = itertools.count()

    def construct(original: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments.update(directory=directory, project_name=f"search-{next(numbers)}")
        original(*call.args, **call.kwargs)

    return wrapping(BaseTuner, "__init__", construct)


def watching_best_epochs(tell: Callable[[Any, float], None]) -> Patch:
    """`tell` gets the model and its value, which is infinite if no epoch's logs have had the objective."""

    def save(original: Any, saver: Any) -> None:
        original(saver)
        tell(saver.model, float(saver.best_value))

    return Search.save_best_epoch.wrapping(save)
