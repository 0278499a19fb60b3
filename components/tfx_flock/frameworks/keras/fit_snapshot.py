"""What a checkpoint holds of a `fit`, and how that is read from the fit and put back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import cast

import keras

from tfx_flock.frameworks.keras import callback_state, callbacks, random_state, values, variables
from tfx_flock.frameworks.keras.calls import Call
from tfx_flock.frameworks.keras.counted_step import CountedStep
from tfx_flock.frameworks.keras.fits import Fit, numbers
from tfx_flock.frameworks.tensorflow import datasets, tracing
from tfx_flock.recovery.checkpoint import Checkpoint, FitPart, LayerAttributes, WorkerPart, Writer
from tfx_flock.recovery.checkpointer import Checkpointer
from tfx_flock.storage.notes import Epoch

_CALLBACKS = "callbacks."


class FitSnapshot:
    """The state of one fit: its variables, its callbacks and its steps. Make it before `on_train_begin`."""

    def __init__(
        self, fit: Fit, call: Call, checkpointer: Checkpointer, callback_list: keras.callbacks.CallbackList
    ) -> None:
        self._fit, self._model, self._call, self._checkpointer = fit, fit.model, call, checkpointer
        self._callback_list, self._callbacks = callback_list, callback_state.by_name(callback_list)
        self._repeated_seeds = tracing.counts.repeated_eagerly
        self._first_attributes: LayerAttributes = {}
        self.training = CountedStep(fit, "train_function", fit.arguments.get("x"), checkpointer.is_resuming)
        self.validation = CountedStep(
            fit, "test_function", fit.arguments.get("validation_data"), checkpointer.is_resuming
        )

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Enter it after `on_train_begin`."""
        for state in self._callbacks.values():
            state.begin()
        try:
            yield
        finally:
            self.training.detach()
            self.validation.detach()

    def before_step(self, function: str, replayed: Checkpoint | None) -> None:
        if not self.training.counts.calls:
            if replayed:
                variables.set_attributes(self._model, replayed.record.workers[self._call.workers.rank].first_attributes)
            self._first_attributes = variables.attributes(self._model)
        (self.training if function == "train_function" else self.validation).expect()

    def obstacle(self) -> str | None:
        """State that cannot be saved."""
        if not self.training.is_attached:
            return "a callback has compiled the model again"
        if tracing.has_unwatched_draws(self._model):
            return "a step with a seeded tf.random op was traced twice, as by `evaluate` or for a shorter batch"
        if self._model.run_eagerly and tracing.counts.repeated_eagerly != self._repeated_seeds:
            return "it runs a seeded tf.random op eagerly, and that op's state cannot be read"
        return (
            self.training.state.obstacle
            or self.validation.state.obstacle
            or datasets.obstacle(self._fit.arguments.get("x"))
        )

    def save(self, epochs: list[Epoch], batches: int | None, is_cut_short: bool) -> None:
        """`batches` are those of the epoch after `epochs`, if it has begun."""

        def describe(writer: Writer) -> FitPart:
            last_logs, outlasts_restart = None, self._checkpointer.store.outlasts_restart
            with contextlib.suppress(values.NotPlain):
                last_logs = values.encode(self.training.logs, writer.put)
            states = {name: state.save(writer, outlasts_restart) for name, state in self._callbacks.items()}
            counts, first_logs = (self.training.counts, self.validation.counts), numbers(self.training.first_logs)
            return FitPart(epochs, batches, *counts, first_logs, last_logs, states, is_cut_short)

        callbacks.flush(self._callback_list)
        own = WorkerPart({}, random_state.capture(), variables.attributes(self._model), self._first_attributes)
        self._checkpointer.save(self._call, self._variables(), own, describe, batches is None and epochs[-1].is_last)

    def load(self, checkpoint: Checkpoint) -> None:
        """All but the random generators."""
        checkpointer = self._checkpointer
        variables.set_attributes(self._model, checkpoint.record.workers[self._call.workers.rank].attributes)
        missing = checkpointer.load(self._call, checkpoint, self._variables())
        if needed := [path for path in missing if not path.startswith(_CALLBACKS)]:
            checkpointer.start_again(self._call, f"this process has no variable at {needed[0]}")
        for name, part in cast(FitPart, checkpoint.record.fit).callbacks.items():
            lost = []
            if name in self._callbacks:
                lost = self._callbacks[name].restore(part, checkpoint, checkpointer.store.has_other_writers)
            lost += sorted({path.split(".")[2] for path in missing if path.startswith(f"{_CALLBACKS}{name}.")})
            if lost:
                checkpointer.say(
                    f"WARNING: the callback {name} did not get back {', '.join(lost[:10])}. What it changes is "
                    "restored if it is an attribute of its own, made of numbers, text, arrays, lists and dicts."
                )

    def _variables(self) -> dict[str, variables.Variable]:
        # tf_keras lowers that variable for an epoch's last steps, and the replay does so again.
        found = variables.VariableIndex().leave_out(self._model.steps_per_execution).add({"model": self._model})
        found.add_used("training", self.training.state)
        found.add_used("validation", self.validation.state)
        for name, state in self._callbacks.items():
            found.add({f"{_CALLBACKS}{name}.{attribute}": held for attribute, held in state.holders().items()})
        return found.variables
