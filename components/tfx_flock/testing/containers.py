"""Local processes that stand in for containers."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tfx_flock.cluster import VARIABLES

# Outlives an emulator that is killed, just long enough to kill what it was running.
_REAPER = """
import os, sys
groups = set()
for line in sys.stdin:
    groups ^= {int(line)}
for group in groups:
    try:
        os.killpg(group, 9)
    except OSError:
        pass
"""


def expand(text: str, variables: Mapping[str, str]) -> str:
    """`$(NAME)` is replaced if NAME is defined, and `$$` is one `$`."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: variables.get(match[1], match[0]) if match[1] else "$", text)


def resolve(env: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Each value may refer to the variables before it."""
    variables: dict[str, str] = {}
    for name, value in env:
        variables[name] = expand(value, variables)
    return variables


class Runtime:
    """What starts an emulator's containers."""

    def __init__(self) -> None:
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-c", _REAPER], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    def start(self, command: Sequence[str], variables: Mapping[str, str], log: Path) -> Container:
        """This process's environment stands in for the image's, and its PATH finds the command."""
        folder = tempfile.mkdtemp(prefix="container-")
        env = {name: value for name, value in os.environ.items() if name not in VARIABLES}
        with open(log, "ab") as output:
            try:
                process = subprocess.Popen(
                    [expand(word, variables) for word in command],
                    env={**env, "TMPDIR": folder, **variables},
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError:
                shutil.rmtree(folder)
                raise
        self.toggle(process.pid)
        return Container(self, process, folder)

    def toggle(self, group: int) -> None:
        if self._reaper.stdin:
            self._reaper.stdin.write(b"%d\n" % group)

    def close(self) -> None:
        self._reaper.communicate(timeout=30)


class Container:
    """One process tree that stands in for a container."""

    def __init__(self, runtime: Runtime, process: subprocess.Popen[bytes], folder: str) -> None:
        self._runtime, self._process, self._folder = runtime, process, folder

    def exit_code(self) -> int | None:
        """As a container runtime reports it: 128 plus the number of a fatal signal."""
        code = self._process.poll()
        return code if code is None or code >= 0 else 128 - code

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def remove(self, grace: float = 0.0) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self.kill()
        self._process.wait(30)
        self._runtime.toggle(self._process.pid)
        shutil.rmtree(self._folder, ignore_errors=True)
