"""Measures how fast several workers train, and how long they wait for their input."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

_FIRST_REPORT_SECONDS = 60


class Meter:
    """The training steps of one process, but for each model's first. Only the chief's has anything to say."""

    def __init__(self) -> None:
        self._rows, self._waiting, self._seconds, self._has_warned = 0, 0.0, 0.0, False
        self.say: Callable[[str], None] = lambda _text: None

    @contextlib.contextmanager
    def speaking(self, say: Callable[[str], None]) -> Iterator[None]:
        silent, self.say = self.say, say
        try:
            yield
        finally:
            self.say = silent

    def on_step(self, rows: int, waiting: float, seconds: float) -> None:
        self._rows, self._waiting, self._seconds = self._rows + rows, self._waiting + waiting, self._seconds + seconds
        if self._seconds - seconds < _FIRST_REPORT_SECONDS <= self._seconds:
            self.report()

    def on_rows_sent(self, size: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            self.say(
                f"The workers' batches differ, so the chief sends its own to all of them: {size / 1e6:.3g} MB a step, "
                f"or {size / 125e3:.3g} ms on a link of 1 Gbit/s. Reading then goes no faster than on one worker. "
                "The usual cause is Python code, or a function of a batch, that draws numbers with no seed."
            )

    def report(self) -> None:
        if self._seconds:
            rate, share = self._rows / self._seconds, self._waiting / self._seconds
            self.say(f"The workers train on {rate:,.0f} examples a second, and wait for input {share:.0%} of the time.")


METER = Meter()
