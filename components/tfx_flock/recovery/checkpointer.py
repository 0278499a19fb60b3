"""Saves and restores the calls of one `run_fn`, or of one attempt at a trial."""

from __future__ import annotations

import base64
import logging
import threading
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, Protocol

from tfx_flock.recovery import archive
from tfx_flock.recovery.checkpoint import UNREADABLE, Checkpoint, FitPart, LoopPart, Stored, WorkerPart, Writer
from tfx_flock.recovery.collective import Collective
from tfx_flock.recovery.notice import NOTICE
from tfx_flock.recovery.policy import SavePoint, SavePolicy
from tfx_flock.recovery.store import CheckpointStore

MAX_CALLS = 100
"""Each keeps a checkpoint, so a loop of thousands of fits would fill the bucket."""


class Call(Protocol):
    """One call of `fit` or `restore_checkpoint` in the user's code."""

    title: str
    """What messages call it."""
    workers: Collective

    @property
    def name(self) -> str:
        """The same for this call after a restart, and for no other call."""


class Variable(Protocol):
    """A library's variable, as bytes."""

    @property
    def copies(self) -> Sequence[object]:
        """One for each of this worker's devices."""

    @property
    def is_per_replica(self) -> bool:
        """Whether the copies differ, as a metric's totals do."""

    @property
    def signature(self) -> str: ...

    def read(self, copy: int = 0) -> memoryview: ...

    def write(self, data: bytes, copy: int | None = None) -> None: ...


@dataclass(frozen=True)
class Vote:
    """A worker's wishes at a point where it could save, or the decision that all workers' wishes add up to."""

    save: bool = False
    exit: bool = False
    steps_until_next: int = 1


class Checkpointer:
    """Writes checkpoints to a store and reads them back, in step with the other workers.

    Args:
        code: a digest of the user's code, which is part of each call's name.
        is_writer: true in one process of a job, which also does the talking.
    """

    def __init__(
        self,
        store: CheckpointStore,
        make_policy: Callable[[], SavePolicy],
        code: str,
        say: Callable[[str], None],
        is_writer: bool,
    ) -> None:
        self.store, self.code, self._say, self._is_writer = store, code, say, is_writer
        # One for each thread, or one fit's saves would keep another's from ever being due.
        self._policies = defaultdict(make_policy, {threading.get_ident(): make_policy()})
        self._unclaimed, self._kept = set(store.names()), set[str]()
        self._restored, self._said = set[str](), set[str]()
        self._calls: Counter[str] = Counter()
        self._lock = threading.Lock()
        self.is_resuming = bool(self._unclaimed)

    def say(self, text: str) -> None:
        if self._is_writer and text not in self._said:
            self._said.add(text)
            self._say(text)

    def count(self, kind: str) -> int:
        """Numbers the calls that are alike."""
        with self._lock:
            self._calls[kind] += 1
            return self._calls[kind]

    def open(self, call: Call) -> Checkpoint | None:
        """The checkpoint of the chief's call, on every worker or on none."""
        name = call.workers.broadcast(
            str, lambda: call.name if self._unclaimed and call.name in self._unclaimed else ""
        )
        if not name:
            if self._unclaimed:
                self.say(
                    f"{call.title} runs from its start: no checkpoint is of this call, "
                    "with this code, data and vocabulary."
                )
            return None
        self._unclaimed.discard(name)
        checkpoint, problem, file = None, "the workers did not read the same one", archive.temporary_file()
        try:
            self.store.fetch(name, file)
            checkpoint = Checkpoint(file)
        except UNREADABLE as error:
            problem = repr(error)
        file.unlink()
        tokens = call.workers.all_gather(str, checkpoint.record.token if checkpoint else "")
        if not checkpoint or len(set(tokens)) > 1 or len(tokens) != len(checkpoint.record.workers):
            self.say(f"WARNING: {call.title} runs from its start, as its checkpoint cannot be used: {problem}.")
            return None
        self.is_resuming = True
        self._restored.add(name)
        self._kept.add(name)
        return checkpoint

    def vote(self, call: Call, point: SavePoint, steps_until_next: int = 1) -> Vote:
        """The chief's policy decides, unless any worker has had notice."""
        is_due = self._policy.should_save(point, self.store.uploads.is_busy)
        wishes = call.workers.all_gather(Vote, Vote(is_due, NOTICE.is_given, steps_until_next))
        must_exit = any(wish.exit for wish in wishes)
        return Vote(wishes[0].save or must_exit, must_exit, wishes[0].steps_until_next)

    def is_blocked(self, call: Call, obstacle: str | None) -> bool:
        """Whether any worker has state that cannot be saved. Every worker must call it at the same point."""
        found = next(filter(None, call.workers.all_gather(str, obstacle or "")), None)
        if found:
            with self._policy.saving():  # So that the next try is not at the next step.
                self.say(f"WARNING: {call.title} saves no checkpoint, so a restart repeats it: {found}.")
        return bool(found)

    def save(
        self,
        call: Call,
        variables: Mapping[str, Variable],
        own: WorkerPart,
        describe: Callable[[Writer], FitPart | LoopPart],
        is_last: bool = False,
    ) -> None:
        """Every worker must call it at the same point. A failure to write fails no training."""
        with self._lock, self._policy.saving():
            for path, each in variables.items():
                if each.is_per_replica:
                    copies = [base64.b64encode(each.read(copy)).decode() for copy in range(len(each.copies))]
                    own.variables[path] = Stored(each.signature, copies)
            workers = call.workers.all_gather(WorkerPart, own)
            if not self._is_writer or not self._has_room(call):
                return
            file = archive.temporary_file()
            try:
                with zipfile.ZipFile(file, "w") as zipped:
                    writer = Writer(zipped)
                    shared = {
                        path: Stored(each.signature, [writer.put(each.read())])
                        for path, each in variables.items()
                        if not each.is_per_replica
                    }
                    writer.finish(shared, workers, describe(writer))
                self.store.put(call.name, file, call.name in self._restored or not self._unclaimed, is_last)
                self._kept.add(call.name)
            except Exception as error:
                file.unlink(missing_ok=True)
                logging.getLogger(__name__).warning("A checkpoint was not saved, and training goes on: %r", error)

    def load(self, call: Call, checkpoint: Checkpoint, variables: Mapping[str, Variable], under: str = "") -> list[str]:
        """Sets the variables whose paths begin with `under`. Returns the paths that have no variable here."""
        record, missing = checkpoint.record, []
        for path, stored in (*record.variables.items(), *record.workers[call.workers.rank].variables.items()):
            if not path.startswith(under):
                continue
            if path not in variables or variables[path].signature != stored.signature:
                missing.append(path)
            elif variables[path].is_per_replica:
                for copy, text in enumerate(stored.blobs):
                    variables[path].write(base64.b64decode(text), copy)
            else:
                variables[path].write(checkpoint.get(stored.blobs[0]))
        return missing

    def forget(self, call: Call) -> None:
        if self._is_writer and self._kept and call.name in self._kept:
            self._kept.discard(call.name)
            self.store.discard(call.name)

    def exit(self, call: Call) -> NoReturn:
        """After a notice. A library may end a worker whose peer has gone, so all wait for the chief's upload."""
        self.store.finish()
        call.workers.all_gather(str, "")
        NOTICE.exit()

    def start_again(self, call: Call, reason: str) -> NoReturn:
        """For a checkpoint that turns out not to fit once it is too late to do without it."""
        self._say(f"WARNING: {call.title} runs again from its start, as {reason}.")
        if self._is_writer:
            self.store.discard(call.name)
            self.store.finish()
        NOTICE.exit()

    @property
    def _policy(self) -> SavePolicy:
        return self._policies[threading.get_ident()]

    def _has_room(self, call: Call) -> bool:
        if len(self._kept) < MAX_CALLS or call.name in self._kept:
            return True
        self.say(
            f"WARNING: only {MAX_CALLS} calls of fit keep a checkpoint, so a restart would repeat the later ones. "
            "In a Trainer, use training.restore_checkpoint and save_checkpoint around the loop."
        )
        return False
