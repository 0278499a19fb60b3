"""Checks, before a job starts, that its replicas will be able to load the user's function."""

from __future__ import annotations

import os

from tfx_flock.errors import ConfigError
from tfx_flock.launch.step import Step
from tfx_flock.storage.location import Location, is_local


def sources(step: Step) -> list[str]:
    """The files that replicas must be able to read."""
    wheel = step.text("module_path").partition("@")[2]
    return [source for source in (wheel, step.text("module_file")) if source]


def check(step: Step, name: str) -> None:
    if (file := step.text("module_file")) and is_local(file) and not os.path.isfile(Location.of(file).uri):
        raise ConfigError(f"module_file={file!r} does not exist.")
    if not (file or step.text("module_path")) and step.text(name).rpartition(".")[0] in ("", "__main__"):
        raise ConfigError(
            f"{name}={step.properties.get(name)!r}: replicas cannot import it. "
            f"Give 'package.module.{name}' from a module other than the running script, or use module_file."
        )
