"""A fit's training and validation steps, and their places in the data."""

from __future__ import annotations

from typing import cast

from tfx_flock.frameworks.keras import backends, values
from tfx_flock.frameworks.keras.array_step import ArrayStep
from tfx_flock.frameworks.keras.calls import Call
from tfx_flock.frameworks.keras.counted_step import CountedStep
from tfx_flock.frameworks.keras.fits import Fit
from tfx_flock.frameworks.tensorflow import datasets, positions, tracing
from tfx_flock.frameworks.tensorflow.positions import Source, Way
from tfx_flock.recovery.checkpoint import Checkpoint, FitPart, Position, Writer
from tfx_flock.recovery.checkpointer import Checkpointer
from tfx_flock.recovery.notice import NOTICE
from tfx_flock.recovery.rereading import Rereading


class FitSteps:
    """The two steps of one fit. It saves where they are, and chooses how a restart gets back there."""

    def __init__(self, fit: Fit, call: Call, checkpointer: Checkpointer) -> None:
        self._fit, self._call, self._checkpointer, given = fit, call, checkpointer, fit.arguments
        self._repeated_seeds, self._described = tracing.counts.repeated_eagerly, set[str]()
        self.rereading = Rereading(checkpointer.versions(call) if checkpointer.is_writer else None)
        self.way: Way | None = None
        training = Source(given.get("x"), given.get("shuffle", True), given.get("steps_per_epoch"))
        validation = Source(given.get("validation_data"), False, given.get("validation_steps"))
        self.are_traced = backends.of(fit.model) == "tensorflow"
        kind = CountedStep if self.are_traced else ArrayStep
        self.training = kind(fit, "train_function", training, checkpointer.is_resuming, self._on_reread)
        self.validation = kind(fit, "test_function", validation, checkpointer.is_resuming, self._on_reread)

    def detach(self) -> None:
        self.training.detach()
        self.validation.detach()

    def add_facts(self) -> None:
        """What each step computes, once it has been traced."""
        for phrase, step in (("its training step", self.training), ("its validation step", self.validation)):
            if phrase not in self._described and step.counts.calls and (graph := step.state.graph()) is not None:
                self._described.add(phrase)
                self._call.facts.add_graph(phrase, graph)

    def obstacle(self) -> str | None:
        """State that cannot be saved."""
        model = self._fit.model
        if not self.training.is_attached:
            return "a callback has compiled the model again"
        if tracing.has_unwatched_draws(model):
            return "a step with a seeded tf.random op was traced twice, as by `evaluate` or for a shorter batch"
        if model.run_eagerly and tracing.counts.repeated_eagerly != self._repeated_seeds:
            return "it runs a seeded tf.random op eagerly, and that op's state cannot be read"
        in_steps = self.training.state.obstacle or self.validation.state.obstacle
        return in_steps or datasets.obstacle(self._fit.arguments.get("x"))

    def positions(self, is_between_epochs: bool) -> list[bytes]:
        """A checkpoint of each worker's iterator, or none. Every worker must call it at the same point."""
        if not self.are_traced:
            return []
        workers, source = self._call.workers, self.training.source
        own = source.capture(self.training.iterator, is_between_epochs, positions.MAX_BYTES // workers.size) or b""
        return workers.all_gather_bytes(own) if all(workers.all_gather(bool, bool(own))) else []

    def position(self, saved: list[bytes], writer: Writer) -> Position | None:
        if not saved:
            return None
        chiefs, *others = (writer.put(memoryview(each)) for each in saved)
        return Position(chiefs, self._surroundings(), others)

    def begin_replay(self, checkpoint: Checkpoint) -> None:
        saved = cast(FitPart, checkpoint.record.fit)
        self.way = Way[self._call.workers.broadcast(str, lambda: self._choose(saved).name)]
        self.training.replay(saved.training, self.way, values.decode(saved.last_logs, checkpoint.get))
        self.validation.replay(saved.validation, self.validation.source.way() if self.are_traced else self.way)

    def end_replay(self, checkpoint: Checkpoint) -> None:
        position = cast(FitPart, checkpoint.record.fit).position
        if self.way is Way.RESTORE and position:
            own = [position.blob, *position.others][self._call.workers.rank]
            positions.restore(self.training.iterator, checkpoint.get(own))
        self.training.end_replay()
        self.validation.end_replay()

    def _surroundings(self) -> str:
        return self.training.source.surroundings(self.training.iterator)

    def _choose(self, saved: FitPart) -> Way:
        source = self.training.source
        if not self.are_traced:
            return Way.READ_ALL
        if saved.position and saved.position.sources == self._surroundings():
            return Way.RESTORE
        if source.has_order and source.can_start_afresh and self.rereading.is_too_slow:
            self._checkpointer.say(
                f"WARNING: {self._call.title} gives up the seeded order of its data, as reading up to its place has "
                "taken longer than the job runs between restarts."
            )
            return Way.START_AFRESH
        return source.way()

    def _on_reread(self, seconds: float) -> None:
        self.rereading.add(seconds)
        if NOTICE.is_given:  # There is nothing new to save.
            self._checkpointer.store.finish()
            NOTICE.exit()
