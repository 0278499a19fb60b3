"""Gets the user's own warnings and errors from a replica to the step's console, and explains `breakpoint()`."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import pdb
import site
import sysconfig
import warnings
from collections.abc import Callable
from typing import NoReturn

from tfx_flock.compat.patching import Patch, patched, together, wrapping
from tfx_flock.compat.table import Patches

MAX_RELAYED = 20
"""Different messages from each process."""
_MAX_CHARACTERS = 2000
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<")


class NoDebugger(BaseException):
    """A `breakpoint()` in a replica. It is no Exception, so it fails the step and not one trial after another."""


def _refuse_breakpoint(*_args: object, **_kwargs: object) -> NoReturn:
    raise NoDebugger(
        "This code runs in a process of its own, with no terminal for a debugger. "
        "Pass backend=Local(in_process=True), or remove the breakpoint."
    )


def install(_patches: Patches, tell: Callable[[str, str], None], user_package: str) -> Patch:
    """Calls `tell(name, text)` for each warning. Equal messages from several processes have one name.

    Args:
        user_package: counts as the user's code even where it is installed among the libraries.
    """
    told: set[str] = set()

    def is_users(path: str) -> bool:
        folders = path.split(os.sep)
        return not path.startswith(_LIBRARIES) or bool({user_package, f"{user_package}.py", "tfx_flock"} & set(folders))

    def relay(text: str) -> None:
        if len(told) >= MAX_RELAYED:
            text = "More warnings and errors are in the logs."
        if text not in told:
            told.add(text)
            with contextlib.suppress(OSError):  # The log has it anyway.
                tell(hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16], text[-_MAX_CHARACTERS:])

    def handle(original: Callable[..., None], logger: logging.Logger, record: logging.LogRecord) -> None:
        original(logger, record)
        if record.levelno >= logging.WARNING and not logger.disabled and is_users(record.pathname):
            with contextlib.suppress(TypeError, ValueError):  # Logging has complained of the format already.
                relay(f"{record.levelname}: {logging.Formatter().format(record)}")

    def show(
        original: Callable[..., None], message: object, category: type, filename: str, lineno: int, *rest: object
    ) -> None:
        original(message, category, filename, lineno, *rest)
        if is_users(filename) and "tfx_flock" not in filename.split(os.sep):
            relay(f"{os.path.basename(filename)}:{lineno}: {category.__name__}: {message}")

    return together(
        wrapping(logging.Logger, "handle", handle),
        wrapping(warnings, "showwarning", show),
        # `breakpoint()` calls it, unless PYTHONBREAKPOINT names another debugger or none.
        patched(pdb, "set_trace", _refuse_breakpoint),
    )
