"""SIGTERM, in a process that runs user code: the notice that its machine is about to go.

The user's own handler may stop training or exit, and neither may pass for a result. So it runs only after the
last checkpoint, or else nothing that the process does afterwards counts.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

from tfx_flock.compat import exit_handlers
from tfx_flock.compat.patching import wrapping
from tfx_flock.compat.table import Patches
from tfx_flock.processes.children import run_and_exit

GRACE_SECONDS = 12.0
"""GKE's Spot pods get 15 in all. A save that takes longer is dropped, and the last periodic one stands."""
EXIT_STATUS = 84

_Handler = Callable[[int, FrameType | None], object] | int | None
_set_handler = signal.signal


class RestartNeeded(BaseException):
    """Raised in place of an exit, in a process that no supervisor would start again."""


class PreemptionNotice:
    """The process's handler of SIGTERM, and its way of exiting to be restarted."""

    def __init__(self) -> None:
        self.is_given = False
        self.is_supervised = False
        """Whether this process is one of ours, and so may be ended."""
        self.exit_hooks: list[Callable[[], None]] = []
        """Called in order before the process exits."""
        self._has_called_user_handler = self._has_told = False
        self._user_handler: _Handler = signal.SIG_DFL
        self._savers: list[object] = []
        self._pid: int | None = None
        self._exiting = threading.Lock()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        def get_handler(original: Callable[[int], _Handler], number: int) -> _Handler:
            return self._user_handler if original(number) == self._on_signal else original(number)

        self._pid, self._user_handler = os.getpid(), signal.getsignal(signal.SIGTERM)
        self.listen_again()
        os.register_at_fork(after_in_child=self._stop_listening)
        try:
            with wrapping(signal, "signal", self._set_user_handler), wrapping(signal, "getsignal", get_handler):
                yield
        finally:
            self._stop_listening()

    def listen_again(self) -> None:
        """TensorFlow takes the signal when it joins a cluster, and does nothing with it."""
        if self._pid == os.getpid() and threading.current_thread() is threading.main_thread():
            _set_handler(signal.SIGTERM, self._on_signal)

    @contextlib.contextmanager
    def awaited(self) -> Iterator[None]:
        """Inside, the caller looks at `is_given`, and then saves and exits."""
        self.listen_again()
        self.exit_if_interrupted()
        self._savers.append(None)
        try:
            yield
        finally:
            self._savers.pop()

    def exit_if_interrupted(self) -> None:
        """Once the user's handler has run, what their code returns may be unfinished."""
        if self._has_called_user_handler:
            self.exit()

    def tell(self) -> None:
        """The user's code hears that some worker has had notice, and may cut its work short."""
        self.is_given = self._has_told = True

    def exit_if_unfinished(self) -> None:
        """Call it when the user's function has returned."""
        if self._has_told:
            self.exit()
        self.exit_if_interrupted()

    def exit(self) -> NoReturn:
        """Ends the process, which its supervisor then starts again."""
        if not self.is_supervised:
            raise RestartNeeded
        if self.is_given and not self._has_called_user_handler and callable(self._user_handler):
            self._has_called_user_handler = True
            with contextlib.suppress(BaseException):
                self._user_handler(signal.SIGTERM, None)
        self._exit()

    def _stop_listening(self) -> None:
        if self._pid is not None:
            self._pid = None
            _set_handler(signal.SIGTERM, self._user_handler)

    def _set_user_handler(self, original: Callable[..., _Handler], number: int, handler: _Handler) -> _Handler:
        if number != signal.SIGTERM or os.getpid() != self._pid:
            return original(number, handler)
        previous, self._user_handler = self._user_handler, signal.SIG_DFL if handler == self._on_signal else handler
        return previous

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.is_given:
            return
        self.is_given, handler = True, self._user_handler
        timer = threading.Timer(GRACE_SECONDS if self._savers or handler != signal.SIG_DFL else 0, self._exit)
        timer.daemon = True
        timer.start()
        if callable(handler) and not self._savers:
            self._has_called_user_handler = True
            handler(number, frame)

    def _exit(self) -> NoReturn:
        def run_hooks() -> int:
            for hook in (*self.exit_hooks, exit_handlers.run):
                with contextlib.suppress(Exception):
                    hook()
            return EXIT_STATUS

        self._exiting.acquire()
        run_and_exit(run_hooks)


NOTICE = PreemptionNotice()
"""A process has one handler for a signal."""


def install(_patches: Patches) -> contextlib.AbstractContextManager[None]:
    return NOTICE.listening()
