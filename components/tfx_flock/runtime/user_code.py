"""Loads the user's function as the stock executors do, without a `pip install` in each process."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from tfx_flock.errors import MissingFunction
from tfx_flock.recovery import archive
from tfx_flock.recovery.checkpointer import Code
from tfx_flock.runtime.program import Context, PlanT
from tfx_flock.runtime.script import Script
from tfx_flock.storage.location import Location

_is_importing: ContextVar[bool] = ContextVar("is_importing", default=False)


def is_importing() -> bool:
    """Whether the user's module is being imported for a step, so that starting another would never end."""
    return _is_importing.get()


def load(context: Context[PlanT], name: str) -> tuple[ModuleType, str]:
    """The user's module, and the name of the function in it."""
    token = _is_importing.set(True)
    try:
        return _load(context, name)
    finally:
        _is_importing.reset(token)


def _load(context: Context[PlanT], name: str) -> tuple[ModuleType, str]:
    properties = {key: str(value) for key, value in context.invocation.properties.items() if value}
    if "module_path" in properties:
        module, _, wheel = properties["module_path"].partition("@")
        if wheel:
            # TFX's wheel holds only the .py files that stood beside the module.
            folder = tempfile.mkdtemp(prefix="user-code-", dir=context.scratch)
            archive.fetch(Location.of(wheel), Path(folder))
            sys.path.append(folder)
        return importlib.import_module(module), name
    if "module_file" in properties:
        from tfx.utils import import_utils

        file = Location.of(properties["module_file"])
        if file.is_local:
            sys.path.append(file.parent.uri)
        else:
            file.download(copy := Path(tempfile.mkdtemp(prefix="user-code-", dir=context.scratch), file.name))
            file = Location.of(copy)
        return sys.modules[import_utils.import_func_from_source(file.uri, "__name__")], properties.get(name, name)
    module, _, function = properties[name].rpartition(".")
    script = Script.of(context.invocation.properties)
    return script.load(module, context.scratch) if script else importlib.import_module(module), function


@dataclass(frozen=True)
class Function:
    """The user's `tuner_fn` or `run_fn`."""

    call: Callable[[object], object]
    code: Code


def function(context: Context[PlanT], name: str) -> Function:
    from tfx_flock.frameworks.keras import backends
    from tfx_flock.runtime import script_globals

    module, name = load(context, name)
    found: Callable[[object], object] | None = getattr(module, name, None)
    # TFX gives a module that it loads from a file no `__file__` on newer Pythons.
    file = str(context.invocation.properties.get("module_file") or getattr(module, "__file__", None) or "")
    if not callable(found):
        raise MissingFunction(f"{file or module.__name__} has no function {name}(fn_args). Define it there.")
    if (script := Script.of(context.invocation.properties)) and name in script.globals:
        script_globals.check(module, script.globals[name])
    package, source = module.__name__.partition(".")[0], Location.of(file)
    contents = set(_neighbours(package, source).values())
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        contents.add(source.read())

    def imported() -> dict[str, str]:
        return {name: hashlib.sha256(text).hexdigest() for name, text in _neighbours(package, source).items()}

    def check_backend() -> None:
        if warning := backends.warning_if_set_late(context.is_in_process):
            context.run.say(warning)

    def call(arguments: object) -> object:
        try:
            return found(arguments)
        finally:
            check_backend()

    check_backend()
    return Function(call, Code(hashlib.sha256(b"\0".join(sorted(contents))).hexdigest(), imported))


def _neighbours(package: str, source: Location) -> dict[str, bytes]:
    """The imported modules of the user's package or folder."""
    folder, contents = f"{source.parent}/", {}
    for name, each in list(sys.modules.items()):
        file = str(vars(each).get("__file__")) if type(each) is ModuleType else ""
        is_neighbour = file.startswith(folder) and "site-packages" not in file and not name.startswith("tfx_flock")
        if file.endswith(".py") and name != "__main__" and (is_neighbour or name.partition(".")[0] == package):
            with contextlib.suppress(OSError):
                contents[name] = Path(file).read_bytes()
    return contents


@contextlib.contextmanager
def unloaded_afterwards(scratch: str) -> Iterator[None]:
    """So that the next step in this process imports its own wheel, and not the modules of this one."""
    path = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = path
        for name, module in list(sys.modules.items()):
            if isinstance(module, ModuleType) and str(vars(module).get("__file__")).startswith(scratch):
                del sys.modules[name]
