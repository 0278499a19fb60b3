"""Checkpoints each `fit` and custom loop of a `run_fn`, in a place that outlasts the job."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from tfx_flock.frameworks.keras import fits
from tfx_flock.frameworks.keras.custom_loops import CustomLoops
from tfx_flock.frameworks.keras.watched_fit import WatchedFit
from tfx_flock.frameworks.listener import FitListener
from tfx_flock.processes import activity
from tfx_flock.recovery.checkpointer import Checkpointer, Code
from tfx_flock.recovery.policy import SavePolicy
from tfx_flock.recovery.results import Results
from tfx_flock.recovery.states import FitState
from tfx_flock.recovery.uploads import Uploads
from tfx_flock.runtime import rendezvous
from tfx_flock.runtime.program import Context
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.storage.notes import Epoch
from tfx_flock.trainer.snapshots import Snapshots
from tfx_flock.trainer.weights import LastWeights

_FREE_SECONDS = 1.0


class _JobCheckpoints:
    """The `CheckpointStore` of a training job. `first` is called before each upload."""

    has_other_writers, keeps_previous = False, True

    def __init__(
        self, context: Context[TrainingPlan], generation: int, uploads: Uploads, first: Callable[[], None]
    ) -> None:
        self._first = first
        self.uploads, self._context, self._generation = uploads, context, generation
        self._place, self._has_progressed = context.run.state.recovery(context.plan.lineage), False

    def names(self) -> list[str]:
        return [name.removesuffix(".zip") for name in self._place.names()]

    def fetch(self, name: str, target: Path) -> None:
        (self._place / f"{name}.zip").download(target)

    def put(self, name: str, file: Path, replaces: Collection[str], is_progress: bool, is_urgent: bool) -> None:
        def on_arrival() -> None:
            self._note(is_progress)
            for each in replaces:
                (self._place / f"{each}.zip").delete()

        self.uploads.send(file, self._place / f"{name}.zip", on_arrival, self._first)

    def discard(self, name: str, is_progress: bool = False) -> None:
        def delete() -> None:
            (self._place / f"{name}.zip").delete()
            self._note(is_progress)

        self.uploads.later(delete)

    def finish(self) -> None:
        self.uploads.finish()

    def outlasts_restart(self, uri: str) -> bool:
        # TFX deletes the outputs of a step that fails.
        return self._context.outlasts_restart(uri) and not uri.startswith(self._context.outputs()["model_run"][0].uri)

    def _note(self, is_progress: bool) -> None:
        if is_progress and not self._has_progressed:
            rendezvous.note_progress(self._context.run.gang(), self._generation)
            self._has_progressed = True


@dataclass
class _Listener(FitListener):
    """Passes a fit's epochs on to the executor, and its weights to the evaluator."""

    model: fits.Model
    every_epochs: int
    snapshots: Snapshots
    show: Callable[[Epoch], None]
    weights: LastWeights | None

    def digest_of_weights(self) -> str:
        if not self.weights:
            return ""
        self.weights.on_model(self.model)
        return self.weights.digest()

    def on_epoch(self, epoch: Epoch, is_restored: bool) -> bool:
        if self.weights:
            if is_restored:  # For any other epoch, `digest_of_weights` has just looked at the model.
                self.weights.on_model(self.model)
            self.weights.on_epoch(epoch)
        if not (is_restored or epoch.is_last) and self.every_epochs and epoch.done % self.every_epochs == 0:
            self.snapshots.take(self.model, epoch.done)
        self.show(epoch)
        return False

    def on_end(self, epoch: Epoch) -> None:
        """The evaluator's last is taken once EarlyStopping has restored the best weights."""
        self.snapshots.take(self.model, epoch.done)
        if self.weights:
            self.weights.after_fit()

    def on_unwatched(self) -> None:
        if self.weights:
            self.weights.forget()
        self.show(Epoch(0, 0, {}, is_last=False))  # An earlier epoch's logs must not pass for the model's metrics.


class Checkpoints:
    """The watcher of a `run_fn`'s fits and custom loops. Until `keep_for` is called, it saves no checkpoint."""

    def __init__(self, context: Context[TrainingPlan], generation: int, on_epoch: Callable[[Epoch], None]) -> None:
        self._context, self._generation, self._on_epoch = context, generation, on_epoch
        self._replicas = context.plan.settings
        self.uploads = Uploads(
            context.is_beside_state, self._replicas.checkpoint_interval, context.outputs()["model"][0].uri
        )
        self.snapshots = Snapshots(context, generation, self.uploads)
        self.weights = LastWeights(context.patches)
        self.checkpointer: Checkpointer | None = None
        self._loops: CustomLoops | None = None

    def keep_for(self, code: Code, first: Callable[[], None], results: Results) -> None:
        """`first` stores the user's own files, which a checkpoint must not be ahead of."""
        context, replicas = self._context, self._replicas
        policy = functools.partial(SavePolicy, replicas.checkpoint_interval, replicas.checkpoint_every, _FREE_SECONDS)
        store = _JobCheckpoints(context, self._generation, self.uploads, first)
        self.checkpointer = Checkpointer(store, policy, code, context.run.say, context.name == "chief", results)
        self._loops = CustomLoops(self.checkpointer, context.patches)

    def fit(self, fit: fits.Fit, can_be_saved: bool) -> fits.History:
        every = self._replicas.checkpoint_every
        self.weights.before_fit(fit.model)
        # Variables that cannot be saved lie on several workers, and one alone cannot read them.
        listener = _Listener(fit.model, every, self.snapshots, self._on_epoch, self.weights if can_be_saved else None)
        watched = WatchedFit(
            fit, listener, self.checkpointer if every and can_be_saved else None, self._context.patches
        )
        if self._loops and watched.recovery.state is not FitState.UNSAVED:
            self._loops.on_fit(watched.recovery.call)
        return watched.run()

    def save_loop(self, model: fits.Model, step: int) -> None:
        activity.beat()
        self.weights.on_loop(model)
        self.snapshots.take(model, step)
        if self._loops:
            self._loops.save(model, step)

    def restore_loop(self, model: fits.Model) -> int:
        step = self._loops.restore(model) if self._loops else 0
        if step and not self._generation:  # A retried step has a new evaluator.
            self.snapshots.take(model, step)
        return step

    def close(self) -> None:
        if self._loops:
            self._loops.awaiting_notice.close()
        self.uploads.finish()
