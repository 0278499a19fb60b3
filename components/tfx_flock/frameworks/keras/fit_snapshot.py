"""What a checkpoint holds of a `fit`, and how that is read from the fit and put back."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import cast

import keras

from tfx_flock import jsonable
from tfx_flock.frameworks.keras import backends, callback_state, callbacks, random_state, reachable, values, variables
from tfx_flock.frameworks.keras.answers import Answers
from tfx_flock.frameworks.keras.calls import Call
from tfx_flock.frameworks.keras.fit_steps import FitSteps
from tfx_flock.frameworks.keras.fits import Fit, numbers
from tfx_flock.frameworks.keras.python_state import Comparison, PythonState
from tfx_flock.frameworks.keras.reachable import Reach
from tfx_flock.frameworks.keras.sharing import Sharing
from tfx_flock.frameworks.tensorflow import contents, datasets, graphs
from tfx_flock.jsonable import JsonObject
from tfx_flock.recovery.checkpoint import Checkpoint, FitPart, WorkerPart, Writer
from tfx_flock.recovery.checkpointer import Checkpointer
from tfx_flock.storage.notes import Epoch

_CALLBACKS, _MODEL = "callbacks.", ""


class FitSnapshot:
    """The state of one fit: its variables, its Python values and its steps. Make it before `on_train_begin`.

    Up to the end of the first step, it adds to the call's facts. From then on, it follows what changes.
    """

    def __init__(
        self, fit: Fit, call: Call, checkpointer: Checkpointer, callback_list: keras.callbacks.CallbackList
    ) -> None:
        self._fit, self._model, self._call, self._checkpointer = fit, fit.model, call, checkpointer
        self._callback_list, self._parts = callback_list, variables.parts(fit.model)
        self._callbacks = callback_state.by_name(callback_list, lambda: list(self._parts.values()))
        self._undo, self._comparisons = contextlib.ExitStack(), dict[str, Comparison]()
        self._epoch_generators: Mapping[str, object] = {}
        self.steps, self.has_begun = FitSteps(fit, call, checkpointer), False
        call.facts.add("which callbacks it has", sorted(self._callbacks))
        for state in self._callbacks.values():
            call.facts.add_values(state.reach())

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Enter it after `on_train_begin`."""
        for state in self._callbacks.values():
            state.follow_files()
        with self._undo:
            self._undo.callback(self.steps.detach)
            yield

    def after_epoch_begin(self) -> None:
        if not self.steps.are_traced:
            self._epoch_generators = random_state.capture_quickly()

    def before_step(self, function: str) -> None:
        if not self.steps.training.counts.calls:
            found = variables.VariableIndex().add({"model": self._model})
            self._call.facts.add_variables("the starting value of", found.variables)
            self._first_weights, self._first_generator = len(variables.weights(self._model)), hash(random.getstate()[1])
        (self.steps.training if function == "train_function" else self.steps.validation).expect()

    def after_first_step(self) -> None:
        backends.attach_state(self._model)
        data = [self._fit.arguments.get(name) for name in ("x", "validation_data")]
        self._parts = variables.parts(self._model)
        self._python = PythonState(self._reach)
        for state in self._callbacks.values():
            state.follow_values()
        self._sharing = Sharing(data, lambda: [self._reach(), *(each.reach() for each in self._callbacks.values())])
        self._undo.enter_context(self._sharing.running())
        self._answers = Answers(self._model, self.steps.training.first_batch, data[0], self._reach)
        self._add_facts_of_first_step()
        self.steps.training.first_batch, self.has_begun = None, True

    def obstacle(self) -> str | None:
        """State that cannot be saved. Call it before each save."""
        callbacks.flush(self._callback_list)
        backends.attach_state(self._model)
        own = self._python.compare()
        self._comparisons = {name: state.python.compare() for name, state in self._callbacks.items()}
        lost = [each for name, state in self._callbacks.items() for each in state.unsavable(self._comparisons[name])]
        self._comparisons[_MODEL] = own
        if lost:
            return f"{lost[0]} has changed and cannot be stored. Give that callback get_state and set_state"
        if lost := own.unsavable():
            return f"{lost[0]} has changed and cannot be stored"
        return self.steps.obstacle() or self._sharing.obstacle(self._comparisons.values(), self._variables())

    def save(self, epochs: list[Epoch], batches: int | None, is_cut_short: bool) -> None:
        """`batches` are those of the epoch after `epochs`, if it has begun."""
        steps, is_last = self.steps, batches is None and epochs[-1].is_last
        outputs, positions = self._answers.outputs(), steps.positions(is_between_epochs=batches is None)

        def describe(writer: Writer) -> FitPart:
            last_logs, outlasts_restart = None, self._checkpointer.store.outlasts_restart
            with contextlib.suppress(values.NotPlain):
                last_logs = values.encode(steps.training.logs, writer.put)
            return FitPart(
                epochs=epochs,
                step=batches,
                training=steps.training.counts,
                validation=steps.validation.counts,
                first_logs=numbers(steps.training.first_logs),
                last_logs=last_logs,
                callbacks={
                    name: state.save(self._comparisons[name], writer, outlasts_restart)
                    for name, state in self._callbacks.items()
                },
                is_cut_short=is_cut_short,
                model_changes=self._comparisons[_MODEL].encode(writer.put),
                answer=self._answers.save(outputs, writer),
                position=steps.position(positions, writer),
                epoch_generators=cast(JsonObject, jsonable.plain(self._epoch_generators)),
                last_batch=steps.training.digest_of_last_batch(),
            )

        steps.add_facts()
        own = WorkerPart({}, random_state.capture(), variables.attributes(self._model))
        self._checkpointer.save(
            self._call, self._variables().variables, own, describe, is_last, steps.rereading.is_gaining
        )
        steps.rereading.on_save()

    def load(self, checkpoint: Checkpoint) -> None:
        """All but the random generators and the place in the data."""
        backends.attach_state(self._model)
        checkpointer, saved = self._checkpointer, cast(FitPart, checkpoint.record.fit)
        lost = self._python.restore(saved.model_changes, checkpoint.get)
        variables.set_attributes(self._model, checkpoint.record.workers[self._call.workers.rank].attributes)
        elsewhere = tuple(f"{_CALLBACKS}{name}." for name in saved.callbacks if name not in self._callbacks)
        missing = checkpointer.load(self._call, checkpoint, self._variables().variables)
        lost += [path for path in missing if not path.startswith(elsewhere)]
        for name, state in self._callbacks.items():
            if part := saved.callbacks.get(name):
                lost += state.restore_files(part, checkpoint, checkpointer.store.has_other_writers)
                lost += state.restore_values(part, checkpoint)
        if lost:
            checkpointer.start_again(self._call, checkpoint, f"{lost[0]} cannot be restored")

    def check(self, checkpoint: Checkpoint) -> None:
        """That what has been loaded is the model that was saved."""
        self.steps.add_facts()
        if not self._checkpointer.claim(self._call, checkpoint):
            self._checkpointer.start_again(self._call, checkpoint, "its validation step is not the saved one")
        if not self._answers.agree_with(cast(FitPart, checkpoint.record.fit).answer, checkpoint):
            reason = "the restored model does not give the saved model's answer to the same rows"
            self._checkpointer.start_again(self._call, checkpoint, reason)

    def _add_facts_of_first_step(self) -> None:
        """A traced step says all that it does. Of Python code, only what it holds and what it gives can be seen."""
        facts, step = self._call.facts, self.steps.training
        self.steps.add_facts()
        if len(variables.weights(self._model)) != self._first_weights:
            facts.add("the seed of its starting weights", self._first_generator)
        if (graph := step.state.graph()) is not None and not graphs.runs_python(graph):
            return
        facts.add_values(self._python.first)
        facts.add_optimizer("its optimizer", self._model.optimizer)
        if step.first_batch is not None and not datasets.runs_python(self._fit.arguments.get("x")):
            phrase = f"what the batch {contents.digest_of_batch(step.first_batch)} makes of"
            facts.add_variables(phrase, variables.VariableIndex().add({"model": self._model}).variables)

    def _reach(self) -> Reach:
        return reachable.of_parts(self._parts, callbacks.members(self._callback_list))

    def _variables(self) -> variables.VariableIndex:
        # tf_keras lowers that variable for an epoch's last steps, and the replay does so again.
        found = variables.VariableIndex().leave_out(self._model.steps_per_execution).add({"model": self._model})
        found.add_used("training", self.steps.training.state)
        found.add_used("validation", self.steps.validation.state)
        for state in self._callbacks.values():
            found.add({_CALLBACKS + path: held for path, held in sorted(state.python.first.holders().items())})
        return found.add(self._python.first.holders())
