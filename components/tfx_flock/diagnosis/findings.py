"""What a diagnosis consists of, and the files through which its replicas report."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import platform
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tfx_flock
from tfx_flock.storage.location import BRIEF_SECONDS, Location
from tfx_flock.storage.notes import Note

Outcome = Literal["passed", "warning", "failed", "skipped"]

CHECKS = ("storage", "rights", "start", "image", "replica storage", "ports", "gpus", "all-reduce", "notice")
REPLICAS = ("chief", "worker-0")
CANNOT_WRITE_EXIT = 2
"""A replica's only way to tell that. No backend starts it again."""
DONE = "done"
"""The file that tells the chief to end the job."""
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASS|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 6


@dataclass(frozen=True)
class Check:
    """The result of one check."""

    name: str
    outcome: Outcome
    detail: str
    fix: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.outcome:8}{self.name}: {self.detail}", *([f"Fix: {self.fix}"] if self.fix else [])]
        return "\n".join(lines).replace("\n", "\n" + " " * 8)


@dataclass(frozen=True)
class Diagnosis:
    """What `doctor` has found."""

    backend: str
    machines: dict[str, int]
    versions: dict[str, str]
    """Of this process."""
    checks: list[Check]

    @property
    def ok(self) -> bool:
        return all(check.outcome != "failed" for check in self.checks)

    def to_json(self) -> str:
        """It holds no settings and no values of variables, so it may go into a bug report."""
        return json.dumps({"version": 1, "ok": self.ok, **dataclasses.asdict(self)}, indent=2)

    def __str__(self) -> str:
        return "\n".join(map(str, self.checks))


@dataclass(frozen=True)
class Versions:
    """What is installed where a replica runs."""

    versions: dict[str, str]


def versions() -> dict[str, str]:
    """The digest tells two builds of one version apart."""
    package = Path(tfx_flock.__file__).parent
    code = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(package.rglob("*.py")))).hexdigest()[:12]
    found = {"python": platform.python_version(), "tfx-flock code": code}
    for name in ("tfx-flock", "tfx", "tensorflow", "keras"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def report_of(folder: Location, replica: str, check: str) -> Note[Check]:
    """Each file is written once, since replacing one needs the right to delete."""
    return Note(folder.within(BRIEF_SECONDS) / f"{replica}.{check.replace(' ', '-')}.json", Check)


def versions_of(folder: Location, replica: str) -> Note[Versions]:
    return Note(folder.within(BRIEF_SECONDS) / f"{replica}.versions.json", Versions)


def check_store(name: str, folder: Location, fix: str) -> Check:
    """Does all that a step does with its store, in a folder that nobody else uses."""
    file = folder.within(BRIEF_SECONDS) / "file"
    try:
        for content in (b"first", b"second"):
            file.write(content)
            is_right = file.read() == content and file.parent.names() == [file.name]
            if not is_right:
                break
        file.delete()
        if not is_right or file.parent.names():
            return Check(name, "failed", "A read or a listing was out of date.", "Turn off the mount's caches.")
    except OSError as error:
        return Check(name, "failed", str(error), fix)
    return Check(name, "passed", "It can write, read, list and delete.")


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    return [value for name, value in environment.items() if _SECRET_NAME.search(name)]


def without(secrets: Iterable[str], check: Check) -> Check:
    """Errors quote logs and URLs, which can hold anything."""
    detail = check.detail
    for secret in sorted((each for each in secrets if len(each) >= _SHORTEST_SECRET), key=len, reverse=True):
        detail = detail.replace(secret, "<hidden>")
    return dataclasses.replace(check, detail=re.sub(r"(?<=://)[^/@\s]+@", "<hidden>@", detail))
