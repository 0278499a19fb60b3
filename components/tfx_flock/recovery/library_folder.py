"""The folder in which a library keeps checkpoints of its own. A restart gets it as it was at its last commit."""

from __future__ import annotations

import functools
import shutil
from pathlib import Path

from tfx_flock.recovery import shared_folder
from tfx_flock.recovery.checkpoint import Checkpoint, StatePart, WorkerPart, Writer
from tfx_flock.recovery.checkpointer import Checkpointer, PlainCall
from tfx_flock.recovery.collective import Collective
from tfx_flock.recovery.fingerprint import Fingerprint, digest
from tfx_flock.recovery.policy import After, SavePoint
from tfx_flock.recovery.shared_folder import SharedFolder

_CHUNK_BYTES = 2**22


class LibraryFolder:
    """One worker's copy. Making it fills `path`, an empty folder. All workers must make each call together."""

    def __init__(self, path: Path, checkpointer: Checkpointer, workers: Collective) -> None:
        self._checkpointer = checkpointer
        self._shared, code = SharedFolder(path, workers, checkpointer.say), checkpointer.code
        self._call = PlainCall("checkpoint_dir()", workers, digest([code.digest, "folder"]), Fingerprint(code.facts()))
        self._attached: dict[str, str] = {}
        """The large files that the store has already, by their digests."""
        self.has_commits = False
        if (checkpoint := checkpointer.open(self._call)) and checkpointer.claim(self._call, checkpoint):
            try:
                self._load(checkpoint)
            except Exception as error:
                checkpointer.start_again(self._call, checkpoint, f"it could not be restored: {error!r:.300}")

    def commit(self, is_resumable: bool = True) -> None:
        """Shares the files, and stores them if they are resumable. After a notice, it ends the process."""
        checkpointer, call, self.has_commits = self._checkpointer, self._call, True
        own, obstacle = {}, None
        try:
            own = self._shared.scan()
        except FileNotFoundError as error:
            obstacle = f"{error.filename} went while it was being read. Wait for the library's save before the commit"
        if not checkpointer.is_blocked(call, obstacle):
            self._shared.share(own)
            if is_resumable:
                checkpointer.save(call, {}, WorkerPart({}, {}), self._describe)
        if checkpointer.vote(call, SavePoint(After.SAVE_CALL)).exit:
            checkpointer.exit(call)

    def _describe(self, writer: Writer) -> StatePart:
        entries, blobs = self._shared.entries, dict[str, str]()
        for name, entry in entries.items():
            if not shared_folder.is_file(entry) or entry in blobs:
                continue
            if (file := self._shared.path / name).stat().st_size < shared_folder.LARGE_BYTES:
                blobs[entry] = writer.put(memoryview(file.read_bytes()))
            else:
                blobs[entry] = writer.attach(self._attached.get(entry), functools.partial(_copy, file))
        if changed := entries.items() - self._shared.scan().items():
            raise OSError(f"{min(changed)[0]} changed during commit_checkpoint_dir(). Wait for the library's save.")
        self._attached = {entry: name for entry, name in blobs.items() if name in writer.attachments}
        return StatePart(blobs, entries=entries)

    def _load(self, checkpoint: Checkpoint) -> None:
        part = checkpoint.record.state
        assert part is not None
        for name, entry in sorted(part.entries.items()):
            if shared_folder.is_file(entry):
                with checkpoint.open(part.blobs[entry]) as stream:
                    self._shared.make(name, entry, iter(functools.partial(stream.read, _CHUNK_BYTES), b""))
            else:
                self._shared.make(name, entry, ())
        self._shared.entries, self.has_commits = dict(part.entries), True
        self._attached = {entry: name for entry, name in part.blobs.items() if name in checkpoint.record.attachments}
        self._checkpointer.results.restore(checkpoint)
        self._checkpointer.say("checkpoint_dir() is back as it was at its last commit.")


def _copy(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
