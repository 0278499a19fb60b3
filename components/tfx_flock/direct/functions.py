"""Turns a function, or the file that has it, into the execution properties by which an executor finds it."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import os
import secrets
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TypeAlias

from tfx.components.trainer.fn_args_utils import FnArgs

from tfx_flock import jsonable
from tfx_flock.direct import callers
from tfx_flock.errors import ConfigError
from tfx_flock.frameworks.keras.variables import is_users_file
from tfx_flock.runtime import script, script_globals
from tfx_flock.runtime.script import Script
from tfx_flock.storage.location import Location, is_local

Function: TypeAlias = "Callable[[FnArgs], object] | str | os.PathLike[str]"
"""A `tuner_fn` or `run_fn`, the path of a file that has one, or its dotted name."""

MAX_SHIPPED_BYTES = 100 * 2**20
_FILE_MODULE = "tfx_flock_user_module"


def check_kind(given: object, name: str) -> None:
    other = "run_fn" if name == "tuner_fn" else "tuner_fn"
    if getattr(given, "__name__", None) == other:
        raise ConfigError(f"{other} was given where {name} belongs.")
    if not (callable(given) or isinstance(given, str | os.PathLike)):
        raise ConfigError(f"{name}={given!r:.100}: it must be a function, not called, or the path of a file with one.")


def obstacle(given: Function) -> str | None:
    """Why another process cannot import it."""
    if not callable(given):
        return None
    home, name = _home(given), getattr(given, "__name__", None)
    code = getattr(inspect.unwrap(given), "__code__", None)
    files = [getattr(home, "__file__", None) or "", *([code.co_filename] if code else [])]
    if name and home and not all(map(os.path.isfile, files)):
        return f"{name} is defined in a notebook's cell or at a prompt"
    if not (name and home and vars(home).get(name) is given):
        return f"{name or type(given).__name__} is not a function at the top level of a file"
    return None


@contextlib.contextmanager
def located(
    given: Function, name: str, is_in_process: bool, ship_to: Location | None = None
) -> Iterator[dict[str, str]]:
    """The properties, for as long as they hold. With `ship_to`, replicas get their code from that object."""
    if isinstance(given, str) and not os.path.isfile(given):  # If its module is imported, it may have been changed.
        module, _, attribute = given.rpartition(".")
        imported = getattr(sys.modules.get(module), attribute, None)
        given = imported if callable(imported) and not obstacle(imported) else given
    if callable(given) and is_in_process:
        with _lent(given, name) as module:
            yield {name: f"{module}.{name}"}
        return
    if callable(given):
        home = _home(given)
        assert home is not None
        module, found = _script_of(home)
        found = replace(found, globals={given.__name__: callers.globals_to_compare(given, home)})
        function = f"{module}.{given.__name__}"
    elif not is_local(text := os.fspath(given)):
        yield {"module_file": text}
        return
    elif (file := Path(Location.of(text).uri)).is_file():
        function, found = f"{_FILE_MODULE}.{name}", Script(str(file.parent), file.name)
    elif all(part.isidentifier() for part in text.split(".")) and not text.endswith(".py"):
        function, found = text, Script()
    else:
        raise ConfigError(f"{text!r} is no file. Give {name} itself, or the path of the file that defines it.")
    if ship_to and found.root:  # An installed package is the image's to bring.
        found = _shipped(found, ship_to) if found.file or is_users_file(f"{found.root}/") else replace(found, root=None)
    yield {name: function, script.PROPERTY: jsonable.encode(replace(found, argv=sys.argv)).decode()}


def _home(function: object) -> ModuleType | None:
    return sys.modules.get(getattr(function, "__module__", None) or "")


def _script_of(module: ModuleType) -> tuple[str, Script]:
    """Its name in a replica. It keeps its own where that leads to its file, as relative imports need."""
    file = Path(os.path.abspath(str(module.__file__)))
    parts = (module.__spec__.name if module.__spec__ else module.__name__).split(".")
    path = file.parent if file.name == "__init__.py" else file.with_suffix("")
    if list(path.parts[-len(parts) :]) == parts and parts != ["__main__"]:
        root = path.parents[len(parts) - 1]
        is_searched = str(root) in map(os.path.abspath, sys.path)
        if is_searched or len(parts) == 1 or (file.parent / "__init__.py").exists():
            return ".".join(parts), Script(str(root))
    return script.MAIN if module.__name__ == "__main__" else _FILE_MODULE, Script(str(file.parent), file.name)


def _shipped(found: Script, target: Location) -> Script:
    """With the Python files in its root, and those of each package there that is a regular one or is imported."""
    root = Path(str(found.root))
    packages = [each for each in root.iterdir() if (each / "__init__.py").is_file() or _is_imported(each)]
    files = {*root.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))}
    files = {file for file in {*files, root / (found.file or "")} if file.is_file()}
    if (size := sum(file.stat().st_size for file in files)) > MAX_SHIPPED_BYTES:
        raise ConfigError(
            f"{root} has {size / 2**20:.0f} MB of Python files, and a job takes up to {MAX_SHIPPED_BYTES // 2**20}. "
            "Move the script to a folder of its own, or install your package in the image."
        )
    with tempfile.TemporaryDirectory() as folder:
        with zipfile.ZipFile(packed := Path(folder, "code.zip"), "w", strict_timestamps=False) as zipped:
            for file in sorted(files):
                zipped.write(file, file.relative_to(root))
        target.upload(packed)
    return replace(found, root=target.uri)


def _is_imported(folder: Path) -> bool:
    return str(folder) in getattr(sys.modules.get(folder.name), "__path__", ())


@contextlib.contextmanager
def _lent(function: Callable[[FnArgs], object], name: str) -> Iterator[str]:
    """The name of a module that has this very object, and its file's `run_fn` for a rehearsal."""
    module, home = ModuleType(f"tfx_flock_lent_{secrets.token_hex(4)}"), _home(function)
    vars(module).update({"run_fn": getattr(home, "run_fn", None), name: function})
    with tempfile.TemporaryDirectory(prefix="tfx-flock-") as folder:
        module.__file__ = getattr(home, "__file__", None)
        if not module.__file__:  # A resumed search looks there to tell whether the code has changed.
            module.__file__ = os.path.join(folder, "cells.py")
            Path(module.__file__).write_text(_text_of_cells(function), "utf-8")
        sys.modules[module.__name__] = module
        try:
            yield module.__name__
        finally:
            del sys.modules[module.__name__]


def _text_of_cells(function: object) -> str:
    used = [function, *(each.value for each in script_globals.reached_by(function).values())]
    functions: list[FunctionType] = [each for each in used if inspect.isfunction(each)]
    cells = {each.__code__.co_filename for each in functions if each.__module__ == "__main__"}
    return "".join(sorted("".join(linecache.getlines(cell)) for cell in cells))
