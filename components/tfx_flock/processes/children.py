"""Child processes that share their parent's imports and never outlive it."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import NoReturn

import psutil

from tfx_flock.compat import exit_handlers

Environment = Mapping[str, str | None]
"""Changes to the environment. None unsets a variable."""

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_DYING_SECONDS = 10


def can_fork() -> bool:
    """macOS system libraries crash after a fork, so children there import for themselves."""
    return os.environ.get("TFX_FLOCK_START_METHOD", "fork" if sys.platform == "linux" else "spawn") == "fork"


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}" + (" (often the out-of-memory killer)" if name == "SIGKILL" else "")


def update_environment(changes: Environment) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def environment(changes: Environment) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    update_environment(changes)
    try:
        yield
    finally:
        update_environment(before)


def is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def die_with_parent(parent: int, signal_number: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal_number, 0, 0, 0)
        if os.getppid() != parent:
            os.kill(os.getpid(), signal_number)
    else:

        def watch() -> None:
            while os.getppid() == parent:
                time.sleep(0.5)
            os.kill(os.getpid(), signal_number)

        threading.Thread(target=watch, daemon=True).start()


def adopt_orphans() -> None:
    """Keeps even daemonised descendants within reach of `kill_descendants`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants(spared: Collection[int] = ()) -> None:
    """All but the `spared` children and theirs. Returns once they are gone: a victim may have just forked."""
    deadline = time.monotonic() + _DYING_SECONDS
    while time.monotonic() < deadline:
        # Each one's children are this process's by the next round.
        if not (victims := [child for child in psutil.Process().children() if child.pid not in spared]):
            return
        for victim in victims:
            with contextlib.suppress(psutil.Error, ChildProcessError):
                for process in (*victim.children(recursive=True), victim):
                    process.kill()
                os.waitpid(victim.pid, os.WNOHANG)
        time.sleep(0.005)


@contextlib.contextmanager
def sigterm_raises() -> Iterator[None]:
    """Turns SIGTERM into SystemExit, so that `finally` blocks end what this process started."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def leave(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)
        raise SystemExit(128 + number)

    previous = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


def run_and_exit(function: Callable[[], int]) -> NoReturn:
    """Exits with the function's status, skipping the interpreter's slow teardown."""
    code = 1
    try:
        code = function()
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


@dataclass(frozen=True)
class Exit:
    """How a child process has ended."""

    name: str
    code: int
    reason: str | None = None
    """Why its parent killed it."""

    def __str__(self) -> str:
        return self.reason or describe_exit(self.code)


class Children:
    """Named child processes, all ended when the `with` block is left.

    The owner must have run no TensorFlow op and no gRPC call: a child forked after either hangs.
    It must have no other children: what a child has started comes to the owner when that child ends, and is killed.
    A child that stays stopped for `frozen_after` seconds is killed, and so reported by `reap`.
    """

    def __init__(self, frozen_after: float, grace: float = 2.0) -> None:
        self._processes: dict[str, BaseProcess] = {}
        self._stopped_since: dict[str, float] = {}
        self._reasons: dict[str, str] = {}
        self._frozen_after = frozen_after
        self._grace = grace
        self._next_check = 0.0

    def __enter__(self) -> Children:
        adopt_orphans()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(list(self._processes))

    def __contains__(self, name: str) -> bool:
        return name in self._processes

    def start(self, name: str, target: Callable[[], int], log: str, env: Environment) -> int:
        """Runs `target` with its output appended to the file `log`. Returns the process id."""
        context = multiprocessing.get_context("fork") if can_fork() else multiprocessing.get_context("spawn")
        # Shared objects that the collector never visits stay shared, and each collection is far quicker.
        gc.freeze()
        process = context.Process(target=_enter, args=(target, os.getpid(), log, dict(env)), name=name)
        self._reasons.pop(name, None)
        process.start()
        self._processes[name] = process
        return process.pid or 0

    def reap(self, timeout: float) -> list[Exit]:
        """Waits up to `timeout` seconds, and returns the children that have ended."""
        multiprocessing.connection.wait([process.sentinel for process in self._processes.values()], timeout)
        self._kill_frozen()
        ended = [
            Exit(name, process.exitcode, self._reasons.get(name))
            for name, process in self._processes.items()
            if process.exitcode is not None
        ]
        for child in ended:
            self._forget(child.name)
        return ended

    def kill(self, name: str, reason: str) -> None:
        """`reap` then reports it, with the reason."""
        self.blame(name, reason)
        self._processes[name].kill()

    def blame(self, name: str, reason: str) -> None:
        """For a child that the caller is about to kill. Any thread may call it."""
        self._reasons[name] = reason

    def stop(self, names: Iterable[str], grace: float | None = None) -> None:
        """SIGTERM, then SIGKILL. These children are not reported by `reap`."""
        processes = {name: self._processes[name] for name in names if name in self._processes}
        for process in processes.values():
            process.terminate()
        deadline = time.monotonic() + (self._grace if grace is None else grace)
        for name, process in processes.items():
            while process.exitcode is None and time.monotonic() < deadline and not is_stopped(process.pid or 0):
                time.sleep(0.005)
            process.kill()
            while process.exitcode is None and time.monotonic() < deadline + _DYING_SECONDS:
                time.sleep(0.005)
            self._forget(name)

    def _forget(self, name: str) -> None:
        with contextlib.suppress(ValueError):
            self._processes.pop(name).close()
        self._stopped_since.pop(name, None)
        self._reasons.pop(name, None)
        if can_fork():  # Spawning starts a helper process of its own.
            kill_descendants(spared=[process.pid or 0 for process in self._processes.values()])

    def _kill_frozen(self) -> None:
        now = time.monotonic()
        if now < self._next_check:
            return
        self._next_check = now + min(self._frozen_after / 4, 2.0)
        for name, process in self._processes.items():
            if not is_stopped(process.pid or 0):
                self._stopped_since.pop(name, None)
            elif now - self._stopped_since.setdefault(name, now) >= self._frozen_after:
                self.kill(name, "was stopped and did not wake")


def _enter(target: Callable[[], int], parent: int, log: str, env: Environment) -> None:
    def run() -> int:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        die_with_parent(parent, signal.SIGKILL)
        adopt_orphans()  # So that a daemon stays this process's own for as long as this one lives.
        exit_handlers.forget()
        os.makedirs(os.path.dirname(log), exist_ok=True)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        update_environment(env)
        # Forked children would otherwise all draw the same numbers.
        random.seed()
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed()
        return target()

    run_and_exit(run)
