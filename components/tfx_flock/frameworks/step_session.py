"""The part of a session that a `run_fn` and a trial have in common: a library's folder, and notice."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from tfx_flock.errors import JobError
from tfx_flock.frameworks import session
from tfx_flock.frameworks.jax import folders as jax_folders
from tfx_flock.processes import activity
from tfx_flock.recovery.checkpointer import Checkpointer
from tfx_flock.recovery.collective import Collective
from tfx_flock.recovery.library_folder import LibraryFolder
from tfx_flock.recovery.notice import NOTICE


class StepSession(session.Session):
    """The session of code that a step runs. Leaving `running` ends it."""

    def __init__(
        self, workers: Collective, find_checkpointer: Callable[[], Checkpointer | None], say: Callable[[str], None]
    ) -> None:
        self._workers, self._find_checkpointer, self._say = workers, find_checkpointer, say
        self._kept: LibraryFolder | None = None
        self._undo, self._awaits_notice = contextlib.ExitStack(), False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with session.made_current(self), self._undo:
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
                self._kept = LibraryFolder(self.folder, checkpointer, self._workers)
        return str(self.folder)

    def commit_checkpoint_dir(self, is_resumable: bool = True) -> None:
        if self.folder is None:
            raise JobError("commit_checkpoint_dir() has no folder to store. Call checkpoint_dir() first.")
        NOTICE.exit_if_interrupted()
        self._workers.meet("commit_checkpoint_dir()")
        jax_folders.refuse_unshared(self._workers, self.folder)
        if self._kept:
            self._kept.commit(is_resumable)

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
