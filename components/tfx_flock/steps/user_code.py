"""Loads the user's function as the stock executors do, without a `pip install` in each process."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import sys
import tempfile
import types
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

from tfx_flock.errors import ConfigError
from tfx_flock.steps.task import Task
from tfx_flock.storage import Location, is_local


def sources(properties: Mapping[str, Any]) -> list[str]:
    """The files that replicas must be able to read to load the function."""
    wheel = (properties.get("module_path") or "").partition("@")[2]
    return [source for source in (wheel, properties.get("module_file")) if source]


def check(properties: Mapping[str, Any], name: str) -> None:
    if properties.get("module_path") or properties.get("module_file"):
        file = properties.get("module_file")
        if file and is_local(file) and not os.path.isfile(Location.of(file).uri):
            raise ConfigError(f"module_file={file!r} does not exist.")
        return
    module = str(properties.get(name) or "").rpartition(".")[0]
    if module in ("", "__main__"):
        raise ConfigError(
            f"{name}={properties.get(name)!r}: replicas cannot import it. "
            f"Give 'package.module.{name}' from a module other than the running script, or use module_file."
        )


def load(task: Task, name: str) -> tuple[Any, str]:
    """The user's module, and the name of the function in it."""
    properties = task.invocation.properties
    if properties.get("module_path"):
        module, _, wheel = properties["module_path"].partition("@")
        if wheel:
            # TFX's wheel holds only the .py files that stood beside the module.
            folder = tempfile.mkdtemp(prefix="user-code-", dir=task.scratch)
            zipfile.ZipFile(io.BytesIO(Location.of(wheel).read())).extractall(folder)
            sys.path.append(folder)
        return importlib.import_module(module), name
    if properties.get("module_file"):
        from tfx.utils import import_utils

        file = Location.of(properties["module_file"])
        if file.is_local:
            sys.path.append(file.parent.uri)
        module = import_utils.import_func_from_source(file.uri, "__name__")
        return sys.modules[module], properties.get(name) or name
    module, _, function = properties[name].rpartition(".")
    return importlib.import_module(module), function


@contextlib.contextmanager
def unloaded_afterwards(scratch: str) -> Iterator[None]:
    """So that the next step in this process imports its own wheel, and not the modules of this one."""
    path = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = path
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__") if isinstance(module, types.ModuleType) else "").startswith(scratch):
                del sys.modules[name]


def function(task: Task, name: str) -> Any:
    module, name = load(task, name)
    if not callable(getattr(module, name, None)):
        raise ConfigError(f"{module.__file__} has no function {name}(fn_args). Define it there.")
    return getattr(module, name)
