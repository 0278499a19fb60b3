"""Where in the user's code a call is made: the lines that led to it, and the loops around them."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

_ENTRIES = ("_call_run_fn", "_run_trial")
"""Our functions that call the user's. What lies above them depends on how the process was started."""
_LIBRARIES = ("tfx_flock", "keras", "tf_keras", "keras_tuner")
"""keras-tuner's loop over executions never skips one, so counting tells them apart."""
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class CallSite:
    """The place of one call in the user's code."""

    lines: list[str]
    """Innermost first."""
    loop_values: list[object]
    is_in_loop: bool

    def __str__(self) -> str:
        return next(iter(self.lines), "an unknown line")


def user_frames() -> list[FrameType]:
    """Innermost first, up to where tfx-flock called the user's code."""
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name in _ENTRIES and module.startswith("tfx_flock."):
            break
        if module.partition(".")[0] not in _LIBRARIES:
            frames.append(frame)
        frame = frame.f_back
    return frames


def lines() -> list[str]:
    """Innermost first."""
    return [f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" for frame in user_frames()]


def here() -> CallSite:
    # Threads start in any order, as a loop's rounds may, and differ in what their functions were given.
    is_in_loop = is_in_thread = threading.current_thread() is not threading.main_thread()
    values = []
    for frame in user_frames():
        if is_in_thread:
            values += [frame.f_locals.get(name) for name in inspect.getargs(frame.f_code).args]
        for span, names in _loops(frame.f_code.co_filename):
            if frame.f_lineno in span:
                is_in_loop = True
                values += [frame.f_locals.get(name) for name in names]
    return CallSite(lines(), values, is_in_loop)


@functools.cache
def _loops(file: str) -> list[tuple[range, list[str]]]:
    """The lines of each loop's body, with its variables. With no source, any line may be in one."""
    if not (source := "".join(linecache.getlines(file))):
        return [(range(2**31), [])]
    loops = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.For):
            loops.append((_lines(node.body[0], node.body[-1]), list(_names(node.target))))
        elif isinstance(node, ast.While):
            loops.append((_lines(node, node), []))
        elif isinstance(node, _COMPREHENSIONS):
            loops.append((_lines(node, node), [name for each in node.generators for name in _names(each.target)]))
    return loops


def _lines(first: ast.stmt | ast.expr, last: ast.stmt | ast.expr) -> range:
    return range(first.lineno, (last.end_lineno or last.lineno) + 1)


def _names(target: ast.expr) -> Iterator[str]:
    return (node.id for node in ast.walk(target) if isinstance(node, ast.Name))
