"""What the functions of `tfx_flock.training` act on: the `run_fn` or the trial that is running, if any."""

from __future__ import annotations

import atexit
import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tfx_flock.errors import JobError
from tfx_flock.processes import activity
from tfx_flock.recovery.checkpointer import Checkpointer
from tfx_flock.recovery.collective import Collective
from tfx_flock.recovery.library_folder import LibraryFolder
from tfx_flock.recovery.notice import NOTICE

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

    def commit_checkpoint_dir(self) -> None:
        """Stores the folder."""

    def is_preempted(self) -> bool:
        return False

    def report_metrics(self, metrics: Mapping[str, float], step: int | None, total: int | None = None) -> None:
        """For a Trainer's artifact, and its line of progress."""

    def report_scores(self, number: int, metrics: Mapping[str, float]) -> None:
        """Of a trial's evaluation with that number. It does not return if the pruner stops the trial."""

    def say(self, text: str) -> None:
        """On the step's console."""


class StepSession(Session):
    """What the sessions of a `run_fn` and of a trial have in common. Leaving `running` ends it."""

    def __init__(
        self, workers: Collective, find_checkpointer: Callable[[], Checkpointer | None], say: Callable[[str], None]
    ) -> None:
        self._workers, self._find_checkpointer, self._say = workers, find_checkpointer, say
        self._kept: LibraryFolder | None = None
        self._undo, self._awaits_notice = contextlib.ExitStack(), False
        self.metrics: dict[str, float] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._undo:
            _sessions.append(self)
            self._undo.callback(_sessions.remove, self)
            yield
            if self._kept and not self._kept.has_commits and self.folder and any(self.folder.iterdir()):
                self.say("WARNING: checkpoint_dir() kept nothing, as commit_checkpoint_dir() was never called.")

    def checkpoint_dir(self) -> str:
        if self.folder is None:
            self._workers.meet("checkpoint_dir()")
            made = tempfile.TemporaryDirectory(prefix="checkpoints-", ignore_cleanup_errors=True)
            self.folder = Path(self._undo.enter_context(made)).resolve()
            if checkpointer := self._find_checkpointer():
                self._await_notice()
                self._kept = LibraryFolder(self.folder, checkpointer, self._workers, self.metrics)
        return str(self.folder)

    def commit_checkpoint_dir(self) -> None:
        if self.folder is None:
            raise JobError("commit_checkpoint_dir() has no folder to store. Call checkpoint_dir() first.")
        NOTICE.exit_if_interrupted()
        self._workers.meet("commit_checkpoint_dir()")
        if self._kept:
            self._kept.commit()

    def is_preempted(self) -> bool:
        activity.beat()
        self._await_notice()
        self._workers.meet("is_preempted()")
        if has_notice := any(self._workers.all_gather(bool, NOTICE.is_given)):
            NOTICE.tell()
        return has_notice

    def say(self, text: str) -> None:
        if self._workers.rank == 0:
            self._say(text)

    def _await_notice(self) -> None:
        if not self._awaits_notice:
            self._awaits_notice = True
            self._undo.enter_context(NOTICE.awaited())


# Not a context variable: user code may train in a thread of its own.
_sessions = [Session()]


def current() -> Session:
    return _sessions[-1]
