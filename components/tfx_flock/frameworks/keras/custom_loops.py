"""Checkpoints of custom loops, which call `restore_checkpoint` before they begin and `save_checkpoint` as they go."""

from __future__ import annotations

import contextlib
import random
from dataclasses import dataclass, field

import keras

from tfx_flock.compat.table import CHECKPOINTS, Patches
from tfx_flock.frameworks.keras import fits, random_state, reachable, variables
from tfx_flock.frameworks.keras.calls import Call
from tfx_flock.frameworks.keras.fits import guarding
from tfx_flock.frameworks.keras.variable import Variable
from tfx_flock.frameworks.tensorflow import dataset_ops, tracing
from tfx_flock.recovery import call_site
from tfx_flock.recovery.checkpoint import Checkpoint, LoopPart, WorkerPart
from tfx_flock.recovery.checkpointer import Checkpointer
from tfx_flock.recovery.notice import NOTICE
from tfx_flock.recovery.policy import After, SavePoint


@dataclass
class _Member:
    """A model that a loop has asked to restore, with all else that was in scope there."""

    model: keras.Model
    call: Call
    roots: dict[str, object]
    step: int | None = None


@dataclass
class _Loop:
    """One loop. Calls of `restore_checkpoint` with no save between them begin the same one, as a GAN's two do."""

    checkpoint: Checkpoint | None
    members: list[_Member] = field(default_factory=list)
    paths: set[str] = field(default_factory=set)
    """The variables and optimizers that existed when it began."""
    fits: list[Call] = field(default_factory=list)
    """Those since its last checkpoint, whose own checkpoints the next one makes useless."""

    @property
    def call(self) -> Call:
        return self.members[0].call

    def find(self) -> variables.VariableIndex:
        found = variables.VariableIndex()
        for member in self.members:
            found.add(member.roots)
        return found

    def add_facts(self, found: variables.VariableIndex, prefix: str) -> None:
        """What its newest member starts from."""
        facts, parts = self.call.facts, variables.parts(self.members[-1].model)
        own = {path: each for path, each in found.variables.items() if path.startswith(prefix)}
        facts.add_variables("the starting value of", own)
        facts.add_values(reachable.of_parts({prefix + name: each for name, each in parts.items()}))
        for path, optimizer in found.optimizers.items():
            if path.startswith(prefix):
                facts.add_optimizer(f"the optimizer {path}", optimizer)

    def takes(self, call: Call) -> bool:
        if self.checkpoint and self.checkpoint.record.loop:
            return not {call.name, *call.older_names}.isdisjoint(self.checkpoint.record.loop.calls)
        return all(member.step is None for member in self.members) and not self.fits


class CustomLoops:
    """The checkpoints of all the custom loops in one `run_fn`."""

    def __init__(self, checkpointer: Checkpointer, patches: Patches) -> None:
        self._checkpointer, self._patches = checkpointer, patches
        self._loops: list[_Loop] = []
        self._seeded_ops: int | None = None
        self.awaiting_notice = contextlib.ExitStack()
        """Nothing tells when a loop has ended, so a notice waits for a save from the first restore on."""

    def on_fit(self, call: Call) -> None:
        for loop in self._loops[-1:]:
            loop.fits.append(call)

    def restore(self, model: keras.Model) -> int:
        if not self._is_off(model):
            with guarding(self._patches, CHECKPOINTS, model):
                return self._restore(model)
            for loop in self._loops[-1:]:
                if loop.checkpoint:  # A part of it may have been loaded.
                    self._checkpointer.start_again(loop.call, loop.checkpoint, "its checkpoint could not be restored")
        return 0

    def save(self, model: keras.Model, step: int) -> None:
        NOTICE.exit_if_interrupted()
        if not self._is_off(model):
            with guarding(self._patches, CHECKPOINTS, model):
                self._save(model, step)

    def _is_off(self, model: keras.Model) -> bool:
        return bool(self._patches.problem(CHECKPOINTS) or self._patches.problem(fits.patch_set_of(model)))

    def _restore(self, model: keras.Model) -> int:
        checkpointer, call = self._checkpointer, Call("loop", model, {}, self._checkpointer)
        self.awaiting_notice.enter_context(NOTICE.awaited())
        self._seeded_ops = _seeded_ops() if self._seeded_ops is None else self._seeded_ops
        if not (self._loops and self._loops[-1].takes(call)):
            self._loops.append(_Loop(checkpointer.open(call)))
        loop = self._loops[-1]
        prefix = f"{len(loop.members)}."
        loop.members.append(_Member(model, call, {prefix + name: each for name, each in _in_scope(model).items()}))
        found = loop.find()
        loop.paths |= {*found.variables, *found.optimizers}
        loop.add_facts(found, prefix)
        if loop.checkpoint and not checkpointer.claim(loop.call, loop.checkpoint):
            if len(loop.members) > 1:
                checkpointer.start_again(loop.call, loop.checkpoint, "one of its models is not the saved one")
            loop.checkpoint = None
        if not (loop.checkpoint and (saved := loop.checkpoint.record.loop)):
            return 0
        for path, trained in saved.optimizers.items():
            if path in found.optimizers and all(each in found.variables for each in trained if each):
                found.build(found.optimizers[path], trained)
        if missing := checkpointer.load(call, loop.checkpoint, loop.find().variables, prefix):
            checkpointer.start_again(loop.call, loop.checkpoint, f"this process has no variable at {missing[0]}")
        own = loop.checkpoint.record.workers[call.workers.rank]
        random_state.restore(own.generators)
        checkpointer.results.restore(loop.checkpoint)
        dataset_ops.reshuffle(None, random.Random(loop.checkpoint.record.token))
        attributes = {
            name.removeprefix(prefix): each for name, each in own.attributes.items() if name.startswith(prefix)
        }
        variables.set_attributes(model, attributes)
        checkpointer.say(
            f"{loop.call.title} resumes after step {saved.step}. Its Python variables, and the order of a shuffled "
            "dataset, cannot be replayed and start afresh."
        )
        return saved.step

    def _save(self, model: keras.Model, step: int) -> None:
        loop = next((each for each in reversed(self._loops) if any(m.model is model for m in each.members)), None)
        if loop is None:
            return
        for member in loop.members:
            member.step = step if member.model is model else member.step
        if any(member.step != step for member in loop.members):
            return
        vote = self._checkpointer.vote(loop.call, SavePoint(After.SAVE_CALL))
        if vote.save:
            self._write(loop, step)
        if vote.exit:
            self._checkpointer.exit(loop.call)

    def _write(self, loop: _Loop, step: int) -> None:
        found = loop.find()
        kept = {path: each for path, each in found.variables.items() if path in loop.paths or not each.is_in_metric}
        # tf_keras would not reset this one in a new process's first epoch.
        kept = {path: each for path, each in kept.items() if not (each.is_in_metric and ".compiled_loss." in path)}
        if self._checkpointer.is_blocked(loop.call, self._obstacle(loop, found, kept)):
            return
        built = {path: trained for path, each in found.optimizers.items() if (trained := found.trained_by(each))}
        part = LoopPart(step, [member.call.name for member in loop.members], built)
        by_member = enumerate(variables.attributes(member.model) for member in loop.members)
        attributes = {f"{number}.{name}": value for number, own in by_member for name, value in own.items()}
        self._checkpointer.save(loop.call, kept, WorkerPart({}, random_state.capture(), attributes), lambda _: part)
        while loop.fits:
            self._checkpointer.forget(loop.fits.pop())

    def _obstacle(self, loop: _Loop, found: variables.VariableIndex, kept: dict[str, Variable]) -> str | None:
        if _seeded_ops() != self._seeded_ops:
            return "it has seeded tf.random ops, whose state cannot be read. Draw from a tf.random.Generator"
        known = {id(found.optimizers[path]) for path in loop.paths & found.optimizers.keys()}
        late = [path for path, each in kept.items() if path not in loop.paths and id(each.holder) not in known]
        in_scope = variables.VariableIndex().add(_in_scope(loop.members[0].model)).optimizers
        late += [path for path, each in in_scope.items() if id(each) not in known]
        return f"{late[0]} did not exist at restore_checkpoint. Make and build it before that call" if late else None


def _seeded_ops() -> int:
    return tracing.counts.traced + tracing.counts.repeated_eagerly


def _in_scope(model: keras.Model) -> dict[str, object]:
    """A loop's optimizer and counters are seldom attributes of its model."""
    frames = call_site.user_frames()
    scopes = [frame.f_locals for frame in frames] + [frame.f_globals for frame in frames[:1]]
    named = {f"{depth}.{name}": each for depth, scope in enumerate(scopes) for name, each in sorted(scope.items())}
    return {"model": model, **{name: each for name, each in named.items() if ".__" not in name}}
