"""What the chief tells the executor of its training. The last note becomes the model's metrics."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace

from tfx_flock.storage.notes import Epoch
from tfx_flock.storage.run import Run


class Progress:
    """The latest epoch or step, written seldom enough for a bucket's one write a second to an object."""

    def __init__(self, run: Run | None) -> None:
        """With no `run`, as on the other workers, it writes nothing."""
        self._run, self._next_write = run, 0.0
        self.reported: dict[str, float] = {}
        """The metrics that the user's code has reported."""
        self._of_fit: dict[str, float] = {}
        self._latest = Epoch(0, 0, {}, is_last=False, is_step=True)
        self._written = self._latest

    def on_epoch(self, epoch: Epoch) -> None:
        self._latest, self._of_fit = epoch, epoch.logs
        for name in epoch.logs:
            self.reported.pop(name, None)
        self._write_now_and_then()

    def on_report(self, metrics: dict[str, float], step: int | None, total: int | None) -> None:
        self.reported |= metrics
        if step is not None:
            self._latest = Epoch(step, total or 0, {}, is_last=False, is_step=True)
        self._write_now_and_then()

    def flush(self, patience: float) -> None:
        epoch = replace(self._latest, logs=self._of_fit | self.reported)
        if self._run and epoch != self._written:
            self._run.within(patience).latest_epoch.write(epoch)
            self._written = epoch

    def _write_now_and_then(self) -> None:
        if (began := time.monotonic()) >= self._next_write:
            with contextlib.suppress(OSError):
                self.flush(0)
            # A store that hangs gets little of training's time.
            self._next_write = began + max(2, 20 * (time.monotonic() - began))
