"""What the functions of `tfx_flock.training` act on: the `run_fn` or the trial that is running, if any."""

from __future__ import annotations

import atexit
import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import keras


class Session:
    """The surroundings of training code. This base class is for code outside of any step, where nothing is kept."""

    folder: Path | None = None
    """What `checkpoint_dir` has given, if it is kept."""

    def restore_model(self, model: keras.Model) -> int:
        return 0

    def save_model(self, model: keras.Model, step: int) -> None:
        """Of a Keras model on TensorFlow."""

    def restore_state(self, state: object) -> tuple[object, int]:
        return state, 0

    def save_state(self, state: object, step: int) -> None:
        """Of any other loop."""

    def checkpoint_dir(self) -> str:
        """A new one each time, as one trial must not resume from another's."""
        atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="tfx-flock-"), ignore_errors=True)
        return folder

    def commit_checkpoint_dir(self, is_resumable: bool = True) -> None:
        """Shares the folder among the workers, and stores it if training could go on from it."""

    def is_preempted(self) -> bool:
        return False

    def report_metrics(self, metrics: Mapping[str, float], step: int | None, total: int | None = None) -> None:
        """For a Trainer's artifact, and its line of progress."""

    def report_scores(self, number: int, metrics: Mapping[str, float]) -> None:
        """Of a trial's evaluation with that number. It does not return if the pruner stops the trial."""

    def say(self, text: str) -> None:
        """On the step's console."""


# Not a context variable: user code may train in a thread of its own.
_sessions = [Session()]


def current() -> Session:
    return _sessions[-1]


@contextlib.contextmanager
def made_current(session: Session) -> Iterator[None]:
    _sessions.append(session)
    try:
        yield
    finally:
        _sessions.pop()
