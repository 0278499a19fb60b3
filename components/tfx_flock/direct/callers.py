"""What the calling script has done that a replica, which imports it afresh, would do again or would miss."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from tfx_flock.errors import ConfigError
from tfx_flock.runtime import script_globals, user_code
from tfx_flock.runtime.script_globals import Global

_UNGUARDED = (
    "Each replica imports {file} to find your function, and would start a step of its own on the way.\n"
    'Put the call under `if __name__ == "__main__":`, or use backend=Local(in_process=True).'
)
_PURE = {"Path", "pathlib", "int", "float", "str", "len", "min", "max"}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension)


def refuse_recursion() -> None:
    if user_code.is_importing():
        raise ConfigError(_UNGUARDED.format(file="your file"))


def globals_to_compare(function: object, home: ModuleType) -> dict[str, str]:
    """Digests of the globals that it reads, for a replica to check. What is plainly wrong is refused here already."""
    parse = functools.cache(_parse)
    file, reached = str(home.__file__), script_globals.reached_by(function)
    if line := _running_line(home):
        guards = [each for each in ast.walk(parse(file)) if isinstance(each, ast.If) and _tests_name(each)]
        if not guards:
            raise ConfigError(_UNGUARDED.format(file=Path(file).name))
        for name in _assigned(statement for guard in guards for statement in guard.body):
            if name.id in reached and name.lineno < line:
                raise ConfigError(
                    f"Your function reads the global variable {name.id}, which line {name.lineno} of {Path(file).name} "
                    f"sets under `if __name__ ...`. A replica does not run that part.\n{script_globals.ADVICE}"
                )
    compared = {name: each for name, each in reached.items() if _is_fixed(each, parse(each.namespace.get("__file__")))}
    return {name: each.digest for name, each in compared.items() if not inspect.ismodule(each.value)}


def _is_fixed(variable: Global, module: ast.Module) -> bool:
    """A number or text that the file works out, such as a rank or a device, may rightly differ in a replica."""
    if not isinstance(variable.value, script_globals.SCALARS):
        return True
    if any(isinstance(node, ast.Global) and variable.name in node.names for node in ast.walk(module)):
        return True
    return variable.name in _constants(module)


def _constants(module: ast.Module) -> set[str]:
    """The names that it assigns once, from literals and from each other."""
    counts, found = Counter(name.id for name in _assigned(module.body)), set[str]()
    for statement in module.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            used = {each.id for each in ast.walk(statement.value) if isinstance(each, ast.Name)}
            called = [ast.unparse(each.func) for each in ast.walk(statement.value) if isinstance(each, ast.Call)]
            if used <= found | _PURE and all(name.rpartition(".")[2] in _PURE for name in called):
                found |= {name.id for name in _assigned([statement]) if counts[name.id] == 1}
    return found


def _tests_name(statement: ast.If) -> bool:
    return any(isinstance(each, ast.Name) and each.id == "__name__" for each in ast.walk(statement.test))


def _assigned(nodes: Iterable[ast.AST]) -> Iterator[ast.Name]:
    """In the module's own scope."""
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node
        elif not isinstance(node, _SCOPES):
            yield from _assigned(ast.iter_child_nodes(node))


def _running_line(module: ModuleType) -> int | None:
    """The line of its top level from which this call has come, if it has."""
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is vars(module) and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    return frame.f_lineno if frame else None


def _parse(file: object) -> ast.Module:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        return ast.parse(Path(str(file)).read_bytes())
    return ast.Module([], [])
