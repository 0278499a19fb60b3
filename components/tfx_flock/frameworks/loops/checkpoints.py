"""The checkpoints of loops that give their state to `restore_checkpoint` and `save_checkpoint`."""

from __future__ import annotations

import contextlib
import hashlib
from dataclasses import dataclass

from tfx_flock import jsonable
from tfx_flock.frameworks.keras import calls, random_state
from tfx_flock.frameworks.loops import surroundings, trees
from tfx_flock.frameworks.loops.surroundings import Surroundings
from tfx_flock.recovery import call_site
from tfx_flock.recovery.blobs import Blobs
from tfx_flock.recovery.checkpoint import Checkpoint, StatePart, WorkerPart
from tfx_flock.recovery.checkpointer import Checkpointer, PlainCall
from tfx_flock.recovery.collective import Collective
from tfx_flock.recovery.fingerprint import Fingerprint, digest
from tfx_flock.recovery.notice import NOTICE
from tfx_flock.recovery.policy import After, SavePoint

_STATE = "state"
_OVERLAPS = (
    "restore_checkpoint was called again before any save. Make one call for the whole loop, as in "
    "`state, step = restore_checkpoint({'a': a, 'b': b})`"
)


@dataclass(frozen=True)
class _Saved:
    """One worker's state."""

    given: trees.Node
    in_scope: surroundings.Saved


@dataclass
class _Loop:
    """One loop, from its call of `restore_checkpoint` on."""

    call: PlainCall
    lines: tuple[str, ...]
    first: dict[str, object]
    """The parts of its state as it was given, by their paths."""
    surroundings: Surroundings
    has_begun: bool = False
    """Whether it has been restored, or has called `save_checkpoint`."""
    obstacle: str | None = None
    unproven: tuple[Checkpoint, str] | None = None
    """Until it saves again: the checkpoint that it was restored from, and a variable that a further round must set."""

    def encode(self, state: object, step: int, blobs: Blobs) -> _Saved:
        """Raises trees.Unsavable."""
        if self.obstacle:
            raise trees.Unsavable(self.obstacle)
        return _Saved(
            trees.encode(state, _STATE, self.first, blobs.put), self.surroundings.encode(state, step, blobs.put)
        )


class StateLoops:
    """All such loops in one `run_fn`. Each worker's state is saved, so none is taken to be a copy of another's."""

    def __init__(self, checkpointer: Checkpointer, workers: Collective) -> None:
        self._checkpointer, self._workers = checkpointer, workers
        self._loops: dict[tuple[str, ...], _Loop] = {}
        """The latest that each place in the code has begun, the newest last."""
        self._savers: dict[tuple[str, ...], tuple[str, ...]] = {}
        """For each place that saves, the place that begins its loop."""
        self.undo = contextlib.ExitStack()

    def restore(self, state: object) -> tuple[object, int]:
        checkpointer, site = self._checkpointer, call_site.here()
        self.undo.enter_context(NOTICE.awaited())  # Nothing tells when a loop has ended.
        self.check_last()
        self._workers.meet("restore_checkpoint")
        call = PlainCall(f"The loop at {site}", self._workers, calls.name_at(site, checkpointer), Fingerprint())
        loop = _Loop(call, tuple(site.lines), dict(trees.walk(state, _STATE)), Surroundings(state))
        self.undo.push(loop.surroundings.undo)
        for earlier in self._loops.values():
            if not earlier.has_begun:
                earlier.obstacle = loop.obstacle = _OVERLAPS
        if replaced := self._loops.pop(loop.lines, None):
            replaced.surroundings.undo.close()
        self._loops[loop.lines] = loop
        self._add_facts(loop)
        if (checkpoint := checkpointer.open(call)) is None or not checkpointer.claim(call, checkpoint):
            return state, 0
        try:
            return self._load(loop, state, checkpoint)
        except Exception as error:  # A part of it may have been loaded.
            checkpointer.start_again(call, checkpoint, f"its checkpoint could not be restored: {error!r:.300}")

    def save(self, state: object, step: int) -> None:
        NOTICE.exit_if_interrupted()
        self._workers.meet(f"save_checkpoint(step={step})")
        if not self._loops:
            self._checkpointer.say("WARNING: save_checkpoint saves nothing, as restore_checkpoint did not come first.")
            return
        loop = self._loops[self._savers.setdefault(tuple(call_site.lines()), next(reversed(self._loops)))]
        loop.has_begun, loop.unproven = True, None
        vote = self._checkpointer.vote(loop.call, SavePoint(After.SAVE_CALL))
        if vote.save:
            with contextlib.closing(Blobs()) as blobs:
                self._write(loop, state, step, blobs)
        if vote.exit:
            self._checkpointer.exit(loop.call)

    def check_last(self) -> None:
        """Call it after a loop. One that was restored at its end has not set the variables that later code reads."""
        for loop in self._loops.values():
            if loop.unproven:
                checkpoint, name = loop.unproven
                self._checkpointer.start_again(
                    loop.call, checkpoint, f"the code after it reads {name} of its last round"
                )

    def _add_facts(self, loop: _Loop) -> None:
        """What it starts from."""
        facts = loop.call.facts.digests
        facts |= self._checkpointer.code.facts()
        parts = {path: each for path, each in loop.first.items() if not trees.is_branch(each)}
        for path, each in (parts | loop.surroundings.starting_values()).items():
            with contextlib.suppress(trees.Unsavable):
                node = trees.encode(each, path, {path: each}, lambda data: hashlib.sha256(data).hexdigest())
                facts[f"the starting value of {path}"] = digest(node.content)

    def _write(self, loop: _Loop, state: object, step: int, blobs: Blobs) -> None:
        checkpointer, saved, obstacle = self._checkpointer, None, None
        with checkpointer.timing():
            try:
                saved = jsonable.dump(loop.encode(state, step, blobs))
            except trees.Unsavable as error:
                obstacle = str(error)
            except Exception as error:  # A fault in looking at the user's objects must not fail their training.
                obstacle = f"reading its state raised {error!r:.300}"
            if checkpointer.is_blocked(loop.call, obstacle):
                checkpointer.forget(loop.call)  # An earlier one may have lacked the same.
                return
            if any(self._workers.all_gather(bool, loop.surroundings.is_in_doubt)):
                return
            blobs.gather(self._workers)
            own = WorkerPart({}, random_state.capture(), state=saved)
            checkpointer.save(loop.call, {}, own, lambda writer: StatePart(blobs.write(writer), step))

    def _load(self, loop: _Loop, state: object, checkpoint: Checkpoint) -> tuple[object, int]:
        part, own = checkpoint.record.state, checkpoint.record.workers[self._workers.rank]
        assert part is not None
        saved = jsonable.load(_Saved, own.state)

        def get(digest: str) -> bytes:
            return checkpoint.get(part.blobs[digest])

        loop.surroundings.restore(saved.in_scope, get)
        restored = trees.decode(saved.given, state, get)
        loop.surroundings.hand_back(restored)
        random_state.restore(own.generators)
        self._checkpointer.results.restore(checkpoint)
        loop.unproven = next(((checkpoint, name) for name in saved.in_scope.read_afterwards), None)
        loop.has_begun = True
        self._checkpointer.say(f"{loop.call.title} resumes after step {part.step}.")
        return restored, part.step
