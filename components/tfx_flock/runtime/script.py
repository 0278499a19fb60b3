"""The file that a function given to `tune`, `train` or `rehearse` stands in, and how a replica imports it."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from tfx_flock import jsonable
from tfx_flock.jsonable import JsonObject
from tfx_flock.recovery import archive
from tfx_flock.storage.location import Location

PROPERTY = "script"
MAIN = "__mp_main__"
"""The running script's name in a replica. It is multiprocessing's, which the caller knows as its own too."""


@dataclass(frozen=True)
class Script:
    """Where the user's module is, and what the caller knows of it."""

    root: str | None = None
    """The folder that imports start from, or for a cluster a ZIP of its code. None for an installed module."""
    file: str | None = None
    """Inside the root, if the module cannot be imported by its name."""
    argv: list[str] = field(default_factory=list)
    globals: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each function, a digest of each global variable that it reads."""

    @classmethod
    def of(cls, properties: JsonObject) -> Script | None:
        return jsonable.decode(cls, str(properties[PROPERTY]).encode()) if properties.get(PROPERTY) else None

    def load(self, name: str, scratch: Path) -> ModuleType:
        root = self.root or ""
        if root and not os.path.isdir(root):
            root = tempfile.mkdtemp(prefix="user-code-", dir=scratch)
            archive.fetch(Location.of(str(self.root)), Path(root))
        if root and root not in sys.path:
            sys.path.insert(0, root)
        if self.argv:
            sys.argv = list(self.argv)
        if self.file is None:
            return importlib.import_module(name)
        loader = importlib.machinery.SourceFileLoader(name, os.path.join(root, self.file))
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module
