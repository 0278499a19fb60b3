"""Lets one `fit` be killed at any step, and still end as if it had not been.

A restarted `fit` takes its first step, which shows whether the checkpoint is its own. Keras's loop then goes on with
the callbacks silenced and the steps replayed, up to the checkpoint's step. There the state is loaded, and checked.
"""

from __future__ import annotations

import contextlib
import math
import random
import time
from collections.abc import Callable, Iterator
from typing import cast

import keras
import tensorflow as tf

from tfx_flock.compat.patching import Patch, together
from tfx_flock.compat.table import CHECKPOINTS, Patches, PatchSet
from tfx_flock.frameworks.keras import backends, callbacks, fits, leaps, random_state, reachable
from tfx_flock.frameworks.keras.calls import Call
from tfx_flock.frameworks.keras.fit_snapshot import FitSnapshot
from tfx_flock.frameworks.keras.fits import Fit, numbers
from tfx_flock.frameworks.tensorflow import caches, dataset_ops, datasets, tracing
from tfx_flock.frameworks.tensorflow.positions import Way
from tfx_flock.recovery import policy
from tfx_flock.recovery.checkpoint import Checkpoint, FitPart
from tfx_flock.recovery.checkpointer import Checkpointer
from tfx_flock.recovery.notice import NOTICE
from tfx_flock.recovery.policy import After, SavePoint
from tfx_flock.recovery.states import FitState
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Epoch


def install(patches: Patches) -> Patch:
    """Around all user code, since a step may be traced, and a dataset made, long before its `fit`."""
    return together(tracing.install(patches), caches.install(patches), leaps.install())


class FitRecovery:
    """The checkpoints of one `fit`: it saves them, and replays a restarted fit up to the last.

    It is a context manager around the fit. `on_restored` gets the epochs that the checkpoint holds.
    """

    _checkpointer: Checkpointer
    _checkpoint: Checkpoint
    _saved: FitPart

    def __init__(
        self, fit: Fit, checkpointer: Checkpointer | None, patches: Patches, on_restored: Callable[[list[Epoch]], None]
    ) -> None:
        self._fit, self._model, self._patches, self._on_restored = fit, fit.model, patches, on_restored
        self.state, self._undo = FitState.NEW, contextlib.ExitStack()
        self._began = self._voted_at = time.monotonic()
        self._steps_between_votes = self._steps_until_vote = 1
        self._is_cut_short = False
        if checkpointer:
            self._checkpointer = checkpointer
            with self.guarding(CHECKPOINTS):
                self._open()
        if self.state is FitState.NEW:
            self._become(FitState.UNSAVED)

    def __enter__(self) -> None:
        if self.state is FitState.TRAINING:
            self._undo.enter_context(NOTICE.awaited())

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._undo.close()
        if kind is None:
            self._become(FitState.ENDED, "the fit ended before its checkpoint's step")

    @property
    def is_replaying(self) -> bool:
        return self.state is FitState.REPLAYING

    @contextlib.contextmanager
    def guarding(self, row: PatchSet) -> Iterator[None]:
        """Around a hook of ours, a fault in which also ends the checkpoints."""
        with fits.guarding(self._patches, row, self._model):
            yield
        problem = self._patches.problem(CHECKPOINTS) or self._patches.problem(fits.patch_set_of(self._model))
        if problem and self._is_active:
            self._become(FitState.UNSAVED, f"its checkpoint could not be restored: {problem}")
            self._undo.close()

    def before_train_begin(self, callback_list: keras.callbacks.CallbackList) -> None:
        if self._is_active:
            with self.guarding(CHECKPOINTS):
                self._snapshot = FitSnapshot(self._fit, self.call, self._checkpointer, callback_list)

    def after_train_begin(self) -> None:
        if self._is_active:
            with self.guarding(CHECKPOINTS):
                self._undo.enter_context(self._snapshot.following())

    def after_epoch_begin(self, epoch: int) -> None:
        if not self._is_active:
            return
        with self.guarding(CHECKPOINTS):
            if self.is_replaying:
                begun = len(self._saved.epochs) + (self._saved.step is not None)
                if epoch == self._fit.epochs.start + begun - 1:
                    random_state.restore(self._saved.epoch_generators)
            self._snapshot.after_epoch_begin()

    def before_step(self, function: str) -> None:
        if self._is_active:
            with self.guarding(CHECKPOINTS):
                self._snapshot.before_step(function)

    def on_step_taken(self) -> None:
        """Before the callbacks hear of it."""
        if self._is_active and not self._snapshot.has_begun:
            with self.guarding(CHECKPOINTS):
                self._snapshot.after_first_step()
                if self.state is FitState.STARTING:
                    self._claim()

    def after_step(self, epochs: list[Epoch], batches: int) -> None:
        self._steps_until_vote -= 1
        self._is_cut_short = bool(self._model.stop_training)
        if self.state is not FitState.TRAINING or self._steps_until_vote > 0 or self._is_cut_short:
            return
        # Under parameter servers, a step returns before it has run.
        if isinstance(backends.strategy_of(self._model), tf.distribute.ParameterServerStrategy):
            return
        if self.call.workers.size > 1:
            seconds, self._voted_at = time.monotonic() - self._voted_at, time.monotonic()
            self._steps_between_votes = policy.steps_until_vote(self._steps_between_votes, seconds)
        self._vote(SavePoint(After.STEP), epochs, batches)

    def after_epoch(self, epochs: list[Epoch]) -> None:
        if self.state is FitState.TRAINING and self._snapshot.has_begun:
            after = After.LAST_EPOCH if epochs[-1].is_last else After.EPOCH
            self._vote(SavePoint(after, epochs[-1].done, time.monotonic() - self._began), epochs, None)

    def replay_epoch_begin(self, epoch: int, call_callbacks: Callable[[], None]) -> None:
        """The hooks of the epoch that the checkpoint lies in may need what `on_epoch_begin` sets up."""
        if epoch != self._fit.epochs.start + len(self._saved.epochs):
            return
        with self.guarding(CHECKPOINTS):
            self._snapshot.load(self._checkpoint)
        before = random_state.capture()
        call_callbacks()
        random_state.restore(before)

    def replay_step(self) -> None:
        calls = self._snapshot.steps.training.counts.calls
        if calls == self._saved.training.calls and self._saved.step is not None:
            self._resume()
        elif calls == self._saved.training.calls:
            self._model.stop_training = self._is_cut_short = self._saved.is_cut_short

    def replay_epoch_end(self, epoch: int) -> None:
        if self._saved.step is None and epoch + 1 == self._saved.epochs[-1].done:
            self._resume()

    @property
    def _is_active(self) -> bool:
        return self.state in (FitState.STARTING, FitState.REPLAYING, FitState.TRAINING)

    def _become(self, state: FitState, obstacle: str = "") -> None:
        if not self.state.can_become(state):
            self._checkpointer.start_again(self.call, self._checkpoint, obstacle)
        self.state = state

    def _open(self) -> None:
        if self._patches.problem(CHECKPOINTS) or _is_left_to_backup(self._fit, self._checkpointer):
            return
        given = self._fit.arguments
        self.call = Call("fit", self._model, given, self._checkpointer)
        self.call.facts.add_arguments(given)
        sources = {name: datasets.python_sources(given.get(name)) for name in ("x", "validation_data")}
        self.call.facts.add_values(reachable.of_parts(sources), names_inputs=True)
        if checkpoint := self._checkpointer.open(self.call):
            self._checkpoint, self._saved = checkpoint, cast(FitPart, checkpoint.record.fit)
            if backends.of(self._model) == "tensorflow":  # The others read all their data again, in its old order.
                dataset_ops.reshuffle([given.get("x")], random.Random(checkpoint.record.token))
        self._become(FitState.STARTING if checkpoint else FitState.TRAINING)

    def _claim(self) -> None:
        lost = [f"{name}.{each}" for name, part in self._saved.callbacks.items() for each in part.lost]
        if lost:
            self._checkpointer.say(f"WARNING: {self.call.title} runs from its start, as {lost[0]} was not saved.")
        if lost or not self._checkpointer.claim(self.call, self._checkpoint):
            self._train()
            return
        self._become(FitState.REPLAYING)
        self._random_state_at_first = random_state.capture()
        self._snapshot.steps.begin_replay(self._checkpoint)

    def _train(self) -> None:
        self._become(FitState.TRAINING)
        del self._checkpoint  # Its file takes up the disk until it is closed.
        self._undo.enter_context(NOTICE.awaited())

    def _vote(self, point: SavePoint, epochs: list[Epoch], batches: int | None) -> None:
        with self.guarding(CHECKPOINTS):
            vote = self._checkpointer.vote(self.call, point, self._steps_between_votes)
            self._steps_between_votes = self._steps_until_vote = vote.steps_until_next
            problem = self._patches.problem(CHECKPOINTS)  # A hook may have failed while the step was traced.
            if vote.save and not self._checkpointer.is_blocked(self.call, problem or self._snapshot.obstacle()):
                self._snapshot.save(epochs, batches, self._is_cut_short)
            if vote.exit:
                self._checkpointer.exit(self.call)

    def _resume(self) -> None:
        saved = self._saved
        with self.guarding(CHECKPOINTS):
            self._snapshot.load(self._checkpoint)
            self._snapshot.check(self._checkpoint)
            # A generator that the data draws from is where it should be, give or take the batches that are read ahead.
            is_over, now = saved.step is None and saved.epochs[-1].is_last, random_state.capture()
            states = self._checkpoint.record.workers[self.call.workers.rank].generators
            is_read_ahead = not is_over and self._snapshot.steps.are_traced
            moved = [
                name for name in states if is_read_ahead and now.get(name) != self._random_state_at_first.get(name)
            ]
            random_state.restore({name: each for name, each in states.items() if name not in moved})
            self._snapshot.steps.end_replay(self._checkpoint)
            self._checkpointer.say(self._describe(is_over, any(now[name] != states[name] for name in moved)))
        self._train()
        self._on_restored(saved.epochs)

    def _describe(self, is_over: bool, has_drawn_otherwise: bool) -> str:
        saved, title = self._saved, self.call.title
        if is_over:
            return f"{title} had finished, and is restored."
        done = self._fit.epochs.start + len(saved.epochs)
        where = f"epoch {done}" if saved.step is None else f"step {saved.step} of epoch {done + 1}"
        steps = self._snapshot.steps
        if steps.way is Way.START_AFRESH:
            return f"{title} resumes after {where}. Its data is shuffled anew, as its order cannot be replayed."
        first = numbers(steps.training.first_logs)
        comparable = {name: value for name, value in saved.first_logs.items() if not math.isnan(value)}
        is_same = all(math.isclose(first.get(name, value), value, rel_tol=1e-5) for name, value in comparable.items())
        if saved.last_batch:
            has_order = saved.last_batch == steps.training.digest_of_last_batch()
        else:
            has_order = not has_drawn_otherwise and steps.training.source.has_order
        if is_same and has_order:
            return f"{title} resumes after {where}."
        return (
            f"{title} resumes after {where}, at the same position in its data. Not all of its draws have a "
            "seed of their own, so the order of its data cannot be replayed for certain."
        )


def _is_left_to_backup(fit: Fit, checkpointer: Checkpointer) -> bool:
    """BackupAndRestore restores less, so it gives way, unless the user's code may count on its files or its hooks."""
    backups = [callback for callback in fit.callbacks if isinstance(callback, callbacks.BACKUPS)]
    if not backups:
        return False
    is_list = isinstance(fit.arguments.get("callbacks"), fit.library.callbacks.CallbackList)
    if is_list or any(map(_is_counted_on, backups)):
        checkpointer.say(
            "WARNING: BackupAndRestore is in charge of a fit, so a restart resets its callbacks and its data."
        )
        return True
    checkpointer.say("WARNING: BackupAndRestore is replaced by the job's own checkpoints, which restore more.")
    fit.arguments["callbacks"] = [callback for callback in fit.callbacks if callback not in backups]
    return False


def _is_counted_on(backup: callbacks.Callback) -> bool:
    is_plain = type(backup) in callbacks.BACKUPS and backup.delete_checkpoint
    return not is_plain or bool(Location.of(backup.backup_dir).names())
