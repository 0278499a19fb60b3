"""One `fit` that can be killed at any step and still end as if it had not been.

A restarted `fit` runs Keras's own loop from its first epoch, with the callbacks silenced and the steps replayed.
That brings the data, and all that Keras counts, to the checkpoint's step. There the state is loaded.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import keras

from tfx_flock.compat import callbacks as compat
from tfx_flock.compat import datasets, generators, tracing, variables
from tfx_flock.compat.patching import wrapping
from tfx_flock.recovery import callback_state, pace, values
from tfx_flock.recovery.checkpoint import Checkpoint, FitPart, Writer
from tfx_flock.recovery.fits import Fit, History
from tfx_flock.recovery.keeper import Keeper
from tfx_flock.recovery.notice import NOTICE
from tfx_flock.recovery.steps import CountedStep
from tfx_flock.recovery.team import Team
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Epoch

_Hook = Callable[..., None]
_NO_PART_OF_A_CALL = ("self", "callbacks", "verbose")
_CALLBACKS = "callbacks."


class Halted(BaseException):
    """The listener has ended a fit inside an epoch, so it has no History."""


@dataclass(frozen=True)
class Stride:
    """One call of the training step, which may take several batches."""

    before: int
    done: int
    total: int | None
    logs: object


@dataclass(frozen=True)
class Listener:
    on_epoch: Callable[[Epoch, bool], bool]
    """Is told whether the epoch was restored. True ends the fit, with no checkpoint."""
    wants_checkpoint: Callable[[Epoch], bool]
    """Although none is due."""
    on_end: Callable[[Epoch], None] = lambda _: None
    """After the callbacks' `on_train_end`, which may have changed the weights."""
    on_first_epoch_step: Callable[[Stride], bool] = lambda _: False
    """True raises Halted."""


class ResumableFit:
    """With no keeper, it only tells the listener."""

    def __init__(self, fit: Fit, keeper: Keeper | None, listener: Listener) -> None:
        self._fit, self._model, self._listener, self._team = fit, fit.model, listener, Team(fit.model)
        self._keeper = keeper if keeper and not _is_left_to_backup(fit, keeper) else None
        self._epochs: list[Epoch] = []
        self._epoch = self._first_epoch = int(cast(int, fit.arguments.get("initial_epoch", 0)))
        self._total = int(cast(int, fit.arguments.get("epochs", 1)))
        self._checkpoint: Checkpoint | None = None
        self._saved: FitPart | None = None
        """Until the replay has reached it."""
        self._changes = contextlib.ExitStack()
        self._has_begun = self._is_cut_short = False
        self._steps = 0
        if self._keeper:
            arguments = {name: value for name, value in fit.arguments.items() if name not in _NO_PART_OF_A_CALL}
            arguments["held out"] = datasets.held_out(arguments.get("x"), arguments.get("validation_split"))
            self._repeated_seeds = tracing.repeated_seeds()
            self.call = self._keeper.identify(fit.model, arguments)
            self._what = f"The fit at {self.call.place}"
            self._checkpoint = self._keeper.open(self.call, self._team, self._what)
            self._saved = self._checkpoint.record.fit if self._checkpoint else None

    @property
    def is_kept(self) -> bool:
        return self._keeper is not None

    def run(self) -> History:
        with self._changes:
            self._changes.enter_context(
                wrapping(self._fit.library.callbacks.CallbackList, "on_train_begin", self._begin)
            )
            if self._keeper and not self._saved:
                self._changes.enter_context(NOTICE.awaited())
            history = self._fit.run()
        if self._keeper and self._saved:
            self._keeper.start_again(self.call, self._what, "the fit ended before its checkpoint's step")
        if self._epochs:
            self._listener.on_end(self._epochs[-1])
        return history

    def _begin(self, original: _Hook, callbacks: keras.callbacks.CallbackList, *args: object, **kwargs: object) -> None:
        if self._has_begun or getattr(callbacks, "model", self._model) not in (self._model, None):
            original(callbacks, *args, **kwargs)
            return
        self._has_begun, self._callbacks = True, callbacks
        self._states = callback_state.by_name(callbacks) if self._keeper else {}
        original(callbacks, *args, **kwargs)
        for state in self._states.values():
            state.begin()
        # Last in the list, it sees what the others add to an epoch's logs, such as the learning rate.
        callbacks.callbacks.append(last := self._fit.library.callbacks.LambdaCallback(on_epoch_end=self._note_logs))
        self._changes.callback(callbacks.callbacks.remove, last)
        self._model.make_test_function()
        self._training = self._count("train_function", self._fit.arguments.get("x"))
        self._validation = self._count("test_function", self._fit.arguments.get("validation_data"))
        if self._saved and self._checkpoint:
            self._training.replayed_logs = values.decode(self._saved.last_logs, self._checkpoint.get)
            self._training.replayed, self._validation.replayed = self._saved.training, self._saved.validation
        self._stride = self._countdown = 1
        self._conferred_at = time.monotonic()
        hooks: dict[str, _Hook] = {
            "on_epoch_begin": self._on_epoch_begin,
            "on_epoch_end": self._on_epoch_end,
            "on_train_batch_begin": functools.partial(self._before_step, self._training),
            "on_test_batch_begin": functools.partial(self._before_step, self._validation),
            "on_train_batch_end": self._after_step,
            **dict.fromkeys(("on_test_begin", "on_test_batch_end", "on_test_end"), self._unless_replaying),
        }
        for name, hook in hooks.items():
            self._changes.enter_context(wrapping(callbacks, name, hook))

    def _count(self, name: str, data: object) -> CountedStep:
        own, moves_data = vars(self._model), self._team.steps_together
        counted = own[name] = CountedStep(
            own[name],
            lambda: variables.steps_per_execution(self._model) * moves_data,
            is_resuming=bool(self._keeper and self._keeper.is_resuming),
            reads_all=bool(self._saved) and datasets.remembers(data, self._fit.arguments.get("shuffle")),
        )
        self._changes.callback(lambda: own[name] is counted and own.update({name: counted.step}))
        return counted

    def _note_logs(self, _epoch: int, logs: object = None) -> None:
        self._logs = numbers(logs)

    def _unless_replaying(self, original: _Hook, *args: object, **kwargs: object) -> None:
        if not self._saved:
            original(*args, **kwargs)

    def _on_epoch_begin(self, original: _Hook, epoch: int, logs: object = None) -> None:
        self._epoch, self._steps = epoch, 0
        if not self._saved:
            original(epoch, logs)
        elif epoch == self._first_epoch + len(self._saved.epochs):
            # The checkpoint lies inside this epoch, whose hooks may need what `on_epoch_begin` sets up.
            if not self._saved.epochs:
                original(epoch, logs)
                return
            self._load(self._saved)
            before = generators.plain_states()
            original(epoch, logs)
            generators.restore(before)

    def _before_step(self, step: CountedStep, original: _Hook, *args: object, **kwargs: object) -> None:
        self._unless_replaying(original, *args, **kwargs)
        if not self._training.tally.calls:
            if self._checkpoint:
                variables.set_knobs(self._model, self._checkpoint.record.workers[self._team.number].first_knobs)
            self._first_knobs = variables.knobs(self._model) if self._keeper else {}
        step.is_expected = True

    def _after_step(self, original: _Hook, batch: int, logs: object = None) -> None:
        before, self._steps = self._steps, batch + 1
        if saved := self._saved:
            if self._training.tally.calls == 1:
                self._generators_at_first = generators.plain_states()
            if self._training.tally.calls == saved.training.calls and saved.step is not None:
                self._resume(saved)
            elif self._training.tally.calls == saved.training.calls:
                self._model.stop_training = self._is_cut_short = saved.is_cut_short
            return
        original(batch, logs)
        if self._epoch == self._first_epoch:
            total = (getattr(self._callbacks, "params", None) or {}).get("steps")
            if self._listener.on_first_epoch_step(Stride(before, self._steps, total, logs)):
                with contextlib.suppress(Exception):  # A callback may count on an epoch having ended.
                    self._callbacks.on_train_end(numbers(logs))
                raise Halted
        self._countdown, self._is_cut_short = self._countdown - 1, bool(self._model.stop_training)
        if self._keeper and self._countdown <= 0 and self._team.steps_together:
            now = time.monotonic()
            stride = 1 if self._team.is_alone else pace.next_stride(self._stride, now - self._conferred_at)
            self._conferred_at = now
            if not self._is_cut_short:
                self._stride = self._countdown = self._confer(self._keeper, batch + 1, False, stride)

    def _on_epoch_end(self, original: _Hook, epoch: int, logs: Mapping[str, object] | None = None) -> None:
        if saved := self._saved:
            if saved.step is None and epoch + 1 == saved.epochs[-1].done:
                self._resume(saved)
            return
        original(epoch, logs)
        is_last = epoch + 1 >= self._total or bool(self._model.stop_training)
        self._epochs.append(ended := Epoch(epoch + 1, self._total, self._logs, is_last))
        if self._listener.on_epoch(ended, False):
            self._model.stop_training = True
        elif self._keeper:
            self._confer(self._keeper, None, self._listener.wants_checkpoint(ended), self._stride)

    def _confer(self, keeper: Keeper, step: int | None, is_wanted: bool, stride: int) -> int:
        """Saves if the workers agree to. Returns the steps until they confer again."""
        decision = keeper.decide(self._team, is_wanted, stride)
        if decision.save and not keeper.is_blocked(self._team, self._what, self._obstacle()):
            compat.flush(self._callbacks)
            knobs = variables.knobs(self._model), self._first_knobs
            keeper.save(
                self.call, self._team, self._variables(), functools.partial(self._describe, keeper, step), knobs
            )
        if decision.leave:
            keeper.leave(self._team)
        return decision.stride

    def _obstacle(self) -> str | None:
        if vars(self._model)["train_function"] is not self._training:
            return "a callback has compiled the model again"
        if tracing.has_unwatched_draws(self._model):
            return "a step with a seeded tf.random op was traced twice, as by `evaluate` or for a shorter batch"
        if self._model.run_eagerly and tracing.repeated_seeds() != self._repeated_seeds:
            return "it runs a seeded tf.random op eagerly, and that op's state cannot be read"
        found = (tracing.state_of(counted.step).obstacle for counted in (self._training, self._validation))
        return next(filter(None, found), None) or datasets.obstacle(self._fit.arguments.get("x"))

    def _variables(self) -> dict[str, variables.Variable]:
        # tf_keras lowers that variable for an epoch's last steps, and the replay does so again.
        found = variables.Found().leave_out(self._model.steps_per_execution).add({"model": self._model})
        for name, counted in (("training", self._training), ("validation", self._validation)):
            found.add_used(name, tracing.state_of(counted.step).variables)
        for name, state in self._states.items():
            found.add({f"{_CALLBACKS}{name}.{attribute}": held for attribute, held in state.holders().items()})
        return found.variables

    def _describe(self, keeper: Keeper, step: int | None, writer: Writer) -> FitPart:
        last_logs = None
        with contextlib.suppress(values.NotPlain):
            last_logs = values.encode(self._training.logs, writer.put)
        states = {name: state.save(writer, keeper.shelf.outlasts_restart) for name, state in self._states.items()}
        tallies = self._training.tally, self._validation.tally
        return FitPart(
            self._epochs, step, *tallies, numbers(self._training.first_logs), last_logs, states, self._is_cut_short
        )

    def _load(self, saved: FitPart) -> None:
        keeper, checkpoint = cast(Keeper, self._keeper), cast(Checkpoint, self._checkpoint)
        variables.set_knobs(self._model, checkpoint.record.workers[self._team.number].knobs)
        missing = keeper.load(checkpoint, self._team, self._variables())
        if needed := [path for path in missing if not path.startswith(_CALLBACKS)]:
            keeper.start_again(self.call, self._what, f"this process has no variable at {needed[0]}")
        for name, part in saved.callbacks.items():
            lost = self._states[name].restore(part, checkpoint, keeper.shelf.has_rivals) if name in self._states else []
            lost += sorted({path.split(".")[2] for path in missing if path.startswith(f"{_CALLBACKS}{name}.")})
            if lost:
                keeper.say(
                    f"WARNING: the callback {name} did not get back {', '.join(lost[:10])}. What it changes is "
                    "restored if it is an attribute of its own, made of numbers, text, arrays, lists and dicts."
                )

    def _resume(self, saved: FitPart) -> None:
        keeper, checkpoint = cast(Keeper, self._keeper), cast(Checkpoint, self._checkpoint)
        self._load(saved)
        # One that the data draws from is where it should be, give or take the batches that are read ahead.
        is_over, now = saved.step is None and saved.epochs[-1].is_last, generators.plain_states()
        states = checkpoint.record.workers[self._team.number].generators
        moved = [name for name in states if not is_over and now.get(name) != self._generators_at_first.get(name)]
        generators.restore({name: each for name, each in states.items() if name not in moved})
        self._epochs = list(saved.epochs)
        self._saved = self._checkpoint = self._training.replayed = self._validation.replayed = None
        keeper.say(self._account(saved, is_over, any(now[name] != states[name] for name in moved)))
        for epoch in self._epochs:
            self._listener.on_epoch(epoch, True)
        self._changes.enter_context(NOTICE.awaited())

    def _account(self, saved: FitPart, is_over: bool, has_drawn_otherwise: bool) -> str:
        if is_over:
            return f"{self._what} had finished, and is restored."
        where = f"epoch {self._epoch + 1}" if saved.step is None else f"step {saved.step} of epoch {self._epoch + 1}"
        first = numbers(self._training.first_logs)
        is_same = all(math.isclose(first.get(k, v), v, rel_tol=1e-5) for k, v in saved.first_logs.items() if v == v)
        if is_same and not has_drawn_otherwise and not datasets.is_racy(self._fit.arguments.get("x")):
            return f"{self._what} resumes after {where}."
        return (
            f"{self._what} resumes after {where}, at the same position in its data. Not all of its draws have a "
            "seed of their own, so the order of its data cannot be replayed for certain."
        )


def numbers(logs: object) -> dict[str, float]:
    found = {}
    for name, value in logs.items() if isinstance(logs, Mapping) else ():
        with contextlib.suppress(TypeError, ValueError):
            found[name] = float(value)
    return found


def _is_left_to_backup(fit: Fit, keeper: Keeper) -> bool:
    """BackupAndRestore restores less, so it gives way, unless it has a backup from an earlier run to go on from."""
    backups = [callback for callback in fit.callbacks if isinstance(callback, compat.BACKUPS)]
    is_list = isinstance(fit.arguments.get("callbacks"), fit.library.callbacks.CallbackList)
    if backups and (is_list or any(Location.of(backup.backup_dir).names() for backup in backups)):
        keeper.say("WARNING: BackupAndRestore is in charge of a fit, so a restart resets its callbacks and its data.")
        return True
    if backups:
        keeper.say("WARNING: BackupAndRestore is replaced by the job's own checkpoints, which restore more.")
        fit.arguments["callbacks"] = [callback for callback in fit.callbacks if callback not in backups]
    return False
