"""Saves and restores the calls of one `run_fn`, or of one attempt at a trial."""

from __future__ import annotations

import base64
import contextlib
import io
import logging
import threading
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, NoReturn, Protocol

from tfx_flock.recovery import archive
from tfx_flock.recovery.checkpoint import Checkpoint, FitPart, Part, Stored, WorkerPart, Writer
from tfx_flock.recovery.collective import Collective
from tfx_flock.recovery.fingerprint import Fingerprint
from tfx_flock.recovery.notice import NOTICE
from tfx_flock.recovery.policy import After, SavePoint, SavePolicy
from tfx_flock.recovery.results import Results
from tfx_flock.recovery.store import CheckpointStore
from tfx_flock.recovery.versions import Versions

MAX_CALLS = 100
"""Each keeps a checkpoint, so a loop of thousands of fits would fill the bucket."""


class Call(Protocol):
    """One call of `fit` or `restore_checkpoint` in the user's code."""

    title: str
    """What messages call it."""
    workers: Collective
    name: str
    """Where in the code it is made. Whether a checkpoint of that name is its own is for the fingerprint to say."""
    older_names: list[str]
    """What a checkpoint of version 2 would be called."""

    def fingerprint(self) -> Fingerprint: ...


@dataclass
class PlainCall:
    """A `Call` whose facts are all known when it is made."""

    title: str
    workers: Collective
    name: str
    facts: Fingerprint
    older_names: list[str] = field(default_factory=list)

    def fingerprint(self) -> Fingerprint:
        return self.facts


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

    def write(self, data: IO[bytes], copy: int | None = None) -> None: ...


@dataclass(frozen=True)
class Code:
    """The user's module, and the neighbours that it imports."""

    digest: str
    """Of those that were imported when the module had been loaded."""
    imported: Callable[[], Mapping[str, str]] = dict
    """The digest of each that has been imported by now, by its name."""

    def facts(self) -> dict[str, str]:
        return {f"the module {name}": text for name, text in self.imported().items()}


@dataclass(frozen=True)
class Vote:
    """A worker's wishes at a point where it could save, or the decision that all workers' wishes add up to."""

    save: bool = False
    exit: bool = False
    steps_until_next: int = 1


class Checkpointer:
    """Writes checkpoints to a store and reads them back, in step with the other workers.

    Args:
        code: the user's code, which a checkpoint belongs to.
        is_writer: true in one process of a job, which also does the talking.
    """

    def __init__(
        self,
        store: CheckpointStore,
        make_policy: Callable[[], SavePolicy],
        code: Code,
        say: Callable[[str], None],
        is_writer: bool,
        results: Results | None = None,
    ) -> None:
        self.results = results or Results()
        self.store, self.code, self._say, self.is_writer = store, code, say, is_writer
        # One for each thread, or one fit's saves would keep another's from ever being due.
        self._policies = defaultdict(make_policy, {threading.get_ident(): make_policy()})
        self._listed, self._said = set(store.names()), set[str]()
        self._unclaimed = {name.partition(".")[0] for name in self._listed}
        """The calls whose checkpoints this run has not got back to."""
        self._restored: set[str] = set()
        self._versions: dict[str, Versions] = {}
        self._kept: set[str] = set()
        self._calls: Counter[str] = Counter()
        self._lock = threading.Lock()
        self.is_resuming = bool(self._unclaimed)
        self.has_version_2 = any("." not in name for name in self._listed)

    def say(self, text: str) -> None:
        if self.is_writer and text not in self._said:
            self._said.add(text)
            self._say(text)

    def count(self, kind: str) -> int:
        """Numbers the calls that are alike."""
        with self._lock:
            self._calls[kind] += 1
            return self._calls[kind]

    def versions(self, call: Call) -> Versions:
        if call.name not in self._versions:
            self._versions[call.name] = Versions(self.store, call.name, self._listed)
        return self._versions[call.name]

    def open(self, call: Call) -> Checkpoint | None:
        """The newest checkpoint at the chief's call that can be read, on every worker or on none."""
        names = call.workers.broadcast(list[str], lambda: self._candidates(call))
        if self._unclaimed and not names:
            self.say(f"{call.title} runs from its start: no checkpoint is of this call and this code.")
        for name in names:
            checkpoint, problem = None, "the workers did not read the same one"
            try:
                checkpoint = Checkpoint(name, self.store.fetch)
            except Exception as error:  # A damaged ZIP raises errors of many kinds.
                problem = repr(error)
            tokens = call.workers.all_gather(str, checkpoint.record.token if checkpoint else "")
            if checkpoint and len(set(tokens)) == 1 and len(tokens) == len(checkpoint.record.workers):
                return checkpoint
            instead = "runs from its start" if name == names[-1] else "goes back to an older checkpoint"
            self.say(f"WARNING: {call.title} {instead}, as one of its checkpoints cannot be used: {problem}.")
        return None

    def claim(self, call: Call, checkpoint: Checkpoint) -> bool:
        """Whether the checkpoint is this call's. Every worker must call it at the same point."""

        def compare() -> str:
            return call.fingerprint().difference(checkpoint.record.fingerprint) or ""

        if difference := call.workers.broadcast(str, compare):
            self.say(f"WARNING: {call.title} runs from its start, as it differs from the saved one in {difference}.")
            return False
        self._unclaimed.discard(checkpoint.name.partition(".")[0])
        self._restored.add(call.name)
        self._kept.add(call.name)
        self.versions(call).go_on_from(checkpoint.name, checkpoint.record.attachments)
        return True

    def vote(self, call: Call, point: SavePoint, steps_until_next: int = 1) -> Vote:
        """The chief's policy decides, unless any worker has had notice."""
        is_due = self._policy.should_save(point, self.store.uploads.is_busy)
        # However short it is, a fit that ends otherwise each time would keep all later ones from resuming.
        is_due |= self.is_resuming and point.after is After.LAST_EPOCH
        wishes = call.workers.all_gather(Vote, Vote(is_due, NOTICE.is_given, steps_until_next))
        must_exit = any(wish.exit for wish in wishes)
        return Vote(wishes[0].save or must_exit, must_exit, wishes[0].steps_until_next)

    def timing(self) -> contextlib.AbstractContextManager[None]:
        """Around a save and the work that leads up to it, all of which then counts as its cost."""
        return self._policy.saving()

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
        describe: Callable[[Writer], Part],
        is_last: bool = False,
        is_gaining: bool = True,
    ) -> None:
        """Every worker must call it at the same point. A failure to write fails no training.

        Args:
            is_gaining: false while this run has trained for less time than it took to get back to its checkpoint.
        """
        facts = call.fingerprint() if self.is_writer else Fingerprint()  # Its cost is no sign of the next save's.
        with self._lock, self._policy.saving():
            for path, each in variables.items():
                if each.is_per_replica:
                    copies = [base64.b64encode(each.read(copy)).decode() for copy in range(len(each.copies))]
                    own.variables[path] = Stored(each.signature, copies)
            workers = call.workers.all_gather(WorkerPart, own)
            if not self.is_writer or not self._has_room(call):
                return
            file, versions = archive.temporary_file(), self.versions(call)
            try:
                with zipfile.ZipFile(file, "w") as zipped:
                    writer = Writer(zipped, versions.attach)
                    shared = {
                        path: Stored(each.signature, [writer.put(each.read())])
                        for path, each in variables.items()
                        if not each.is_per_replica
                    }
                    part = describe(writer)
                    # A fit follows the files of its callbacks itself.
                    writer.finish(
                        shared, workers, part, facts, None if isinstance(part, FitPart) else self.results.save(writer)
                    )
                is_new_work = call.name in self._restored or not self._unclaimed
                versions.add(file, writer.attachments, is_new_work and is_gaining, is_last)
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
                    variables[path].write(io.BytesIO(base64.b64decode(text)), copy)
            else:
                variables[path].write(checkpoint.open(stored.blobs[0]))
        return missing

    def forget(self, call: Call) -> None:
        if self.is_writer and call.name in self._kept:
            self._kept.discard(call.name)
            self.versions(call).discard_all()

    def exit(self, call: Call) -> NoReturn:
        """After a notice. A library may end a worker whose peer has gone, so all wait for the chief's upload."""
        self.store.finish()
        call.workers.all_gather(str, "")
        NOTICE.exit()

    def start_again(self, call: Call, checkpoint: Checkpoint, reason: str) -> NoReturn:
        """For a checkpoint that turns out not to fit once it is too late to do without it.

        The restart is not counted against the job. Each deletes a checkpoint, so they come to an end.
        """
        self._say(f"WARNING: {call.title} runs again from an older checkpoint or from its start, as {reason}.")
        self.store.discard(checkpoint.name, is_progress=True)
        self.store.finish()
        NOTICE.exit()

    def _candidates(self, call: Call) -> list[str]:
        return [*self.versions(call).newest_first(), *(name for name in call.older_names if name in self._listed)]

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
