"""The local variables that a loop assigns. Nothing can restore those, so it matters which of them outlive a round."""

from __future__ import annotations

import ast
import functools
import linecache
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class LocalNames:
    """Of the loops around one line."""

    assigned: frozenset[str] = frozenset()
    carried: frozenset[str] = frozenset()
    """Those that a round reads before it assigns them, and so takes from the round before."""
    read_afterwards: frozenset[str] = frozenset()


def of(frame: FrameType, restored_at: Collection[str]) -> LocalNames:
    """A loop whose body also holds a line of `restored_at` is left out, since a restart repeats all its rounds."""
    file = frame.f_code.co_filename
    places = (each.rpartition(":") for each in restored_at)
    return _of(file, frame.f_lineno, frozenset(int(line) for name, _, line in places if name == os.path.basename(file)))


@functools.cache
def _of(file: str, line: int, restoring_lines: frozenset[int]) -> LocalNames:
    around = [node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if _holds(node, line)]
    if not (function := next((node for node in reversed(around) if isinstance(node, _FUNCTIONS)), None)):
        return LocalNames()
    loops = [
        node
        for node in around[around.index(function) :]
        if isinstance(node, ast.For | ast.While)
        and not any(_holds(statement, each) for statement in node.body for each in restoring_lines)
    ]
    if not loops:
        return LocalNames()
    outermost = loops[0]
    in_round = list(_names([outermost.target if isinstance(outermost, ast.For) else outermost.test, *outermost.body]))
    assigned = {name.id for name in in_round if isinstance(name.ctx, ast.Store)}
    later = (name for name in _names(ast.iter_child_nodes(function)) if name.lineno > (outermost.end_lineno or line))
    return LocalNames(frozenset(assigned), _read_first(in_round) & assigned, _read_first(later) & assigned)


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= (getattr(node, "end_lineno", None) or 0)


def _read_first(names: Iterable[ast.Name]) -> frozenset[str]:
    first: dict[str, ast.expr_context] = {}
    for name in names:
        first.setdefault(name.id, name.ctx)
    return frozenset(name for name, use in first.items() if isinstance(use, ast.Load))


def _names(nodes: Iterable[ast.AST]) -> Iterator[ast.Name]:
    """In the order in which Python comes to them, without the variables of inner scopes."""
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield ast.copy_location(ast.Name(node.target.id, ast.Load()), node)
            yield from _names([node.value, node.target])
        elif isinstance(node, ast.Assign):
            yield from _names([node.value, *node.targets])
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
            yield from _names([node.value, node.target])
        elif isinstance(node, ast.For):
            yield from _names([node.iter, node.target, *node.body, *node.orelse])
        elif isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS)):
            inside = list(_names(ast.iter_child_nodes(node)))
            own = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
            own |= {name.id for name in inside if isinstance(name.ctx, ast.Store)}
            yield from (name for name in inside if name.id not in own)
        else:
            yield from _names(ast.iter_child_nodes(node))
