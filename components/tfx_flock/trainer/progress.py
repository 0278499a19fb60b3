"""What the chief tells the executor of its training. The last note becomes the model's metrics."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace

from tfx_flock.storage.location import OUTAGE_SECONDS
from tfx_flock.storage.notes import Epoch, Trained
from tfx_flock.storage.run import Run
from tfx_flock.trainer.curves import CurveWriter
from tfx_flock.trainer.weights import LastWeights

_NAMED_WEIGHTS = 3


class Progress:
    """The latest epoch or step, written seldom enough for a bucket's one write a second to an object."""

    def __init__(self, run: Run | None, keeps_curves: bool = False) -> None:
        """With no `run`, as on the other workers, it writes nothing."""
        self._run, self._next_write = run, 0.0
        self.reported: dict[str, float] = {}
        """The metrics that the user's code has reported."""
        self._weights_at_report: dict[str, str | None] = {}
        self._of_fit: dict[str, float] = {}
        self._latest = Epoch(0, 0, {}, is_last=False, is_step=True)
        self._written = self._latest
        self._has_gone_back = False
        self._curves = CurveWriter() if run and keeps_curves else None

    def on_epoch(self, epoch: Epoch) -> None:
        self._latest, self._of_fit = epoch, epoch.logs
        for name in epoch.logs:
            self.reported.pop(name, None)
        if self._curves:
            self._curves.on_epoch(epoch)
        self._write_now_and_then()

    def on_report(self, metrics: dict[str, float], step: int | None, total: int | None, weights: str | None) -> None:
        """`weights` is a digest of those that the model had then. It is empty before a fit, and None inside one."""
        self.reported |= metrics
        self._weights_at_report |= dict.fromkeys(metrics, weights)
        if step is not None:
            self._latest = Epoch(step, total or 0, {}, is_last=False, is_step=True)
            if self._curves:
                self._add_to_curves(self._curves, metrics, step)
        self._write_now_and_then()

    def finish(self, weights: LastWeights) -> None:
        """Once `run_fn` has returned."""
        if not self._run:
            return
        self._flush(OUTAGE_SECONDS)
        if self._curves:
            self._curves.write(self._run)
        (restored, is_of_no_epoch), final = weights.origin(), ("", weights.digest())
        if restored:
            valid = {name: value for name, value in self.reported.items() if self._weights_at_report.get(name) in final}
            restored = replace(restored, logs=restored.logs | valid)
        self._run.final_weights.write(Trained(restored, weights.not_numbers()[:_NAMED_WEIGHTS], is_of_no_epoch))

    def _add_to_curves(self, curves: CurveWriter, metrics: dict[str, float], step: int) -> None:
        if not curves.on_report(metrics, step) and self._run and not self._has_gone_back:
            self._has_gone_back = True
            self._run.say("WARNING: the step of report_metrics has gone back. Listeners get only steps that rise.")

    def _flush(self, patience: float) -> None:
        epoch = replace(self._latest, logs=self._of_fit | self.reported)
        if self._run and epoch != self._written:
            self._run.within(patience).latest_epoch.write(epoch)
            self._written = epoch

    def _write_now_and_then(self) -> None:
        if (began := time.monotonic()) >= self._next_write:
            with contextlib.suppress(OSError):
                self._flush(0)
                if self._run and self._curves and self._curves.is_due:
                    self._curves.write(self._run.within(0))
            # A store that hangs gets little of training's time.
            self._next_write = began + max(2, 20 * (time.monotonic() - began))
