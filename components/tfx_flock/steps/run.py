"""One job's folder in the state directory, through which its executor and replicas talk."""

from __future__ import annotations

import hashlib
import re
import secrets
import time
from dataclasses import dataclass, field, fields
from typing import Any

from tfx_flock.errors import FlockError
from tfx_flock.storage import Location

VERSION = 1
STATE_FOLDER = ".flock"
_MAX_FAILURE_CHARACTERS = 50_000


@dataclass(frozen=True)
class Invocation:
    """All that a replica needs to know. It holds the token, so it is never logged."""

    kind: str
    title: str
    inputs: str
    outputs: str
    properties: dict[str, Any]
    plan: dict[str, Any]
    is_remote: bool
    token: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)


@dataclass(frozen=True)
class Run:
    place: Location

    @classmethod
    def all_in(cls, state: Location) -> list[Run]:
        """Oldest first."""
        names = (state / "runs").names()
        return [cls(state / "runs" / name) for name in names if re.fullmatch(r"\d{4,}-[0-9a-f]+-[0-9a-f]+", name)]

    @classmethod
    def new(cls, state: Location, execution: str) -> Run:
        number = 1 + max((int(run.name.partition("-")[0]) for run in cls.all_in(state)), default=0)
        return cls(state / "runs" / f"{number:04d}-{execution}-{secrets.token_hex(4)}")

    @property
    def name(self) -> str:
        return self.place.name

    @property
    def execution(self) -> str:
        return self.name.split("-")[1]

    @property
    def key(self) -> str:
        return hashlib.sha256(self.place.uri.encode()).hexdigest()[:24]

    @property
    def state(self) -> Location:
        return self.place.parent.parent

    @property
    def invocation_file(self) -> Location:
        return self.place / "invocation.json"

    @property
    def logs(self) -> Location:
        return self.place / "logs"

    def write_invocation(self, invocation: Invocation) -> None:
        self.invocation_file.write_json({"version": VERSION, **vars(invocation)}, private=True)

    def read_invocation(self) -> Invocation:
        stored = self.invocation_file.read_json()
        if stored["version"] != VERSION:
            raise FlockError(
                f"{self.invocation_file} has version {stored['version']}, and this tfx-flock reads version "
                f"{VERSION}. Install the same tfx-flock in the image as where the pipeline runs."
            )
        return Invocation(**{f.name: stored[f.name] for f in fields(Invocation)})

    def note(self, name: str, content: dict[str, Any]) -> None:
        (self.place / f"{name}.json").write_json({"version": VERSION, "time": time.time(), **content})

    def read_note(self, name: str) -> dict[str, Any] | None:
        try:
            content: dict[str, Any] = (self.place / f"{name}.json").read_json()
        except FileNotFoundError:
            return None
        return content

    def signal(self, name: str) -> None:
        """Tells every replica of a fact, such as `finished`. One listing reads them all."""
        self.note(f"signals/{name}", {})

    def signals(self) -> set[str]:
        return {name.removesuffix(".json") for name in (self.place / "signals").names()}

    def notice(self, name: str, text: str) -> None:
        """Has the executor print `text`, once."""
        self.note(f"notices/{name}", {"text": text})

    def fail(self, name: str, message: str, log: str | None = None) -> None:
        """`log` names the process whose log tells more, if it is not the one that failed."""
        content = {"name": name, "message": message[-_MAX_FAILURE_CHARACTERS:], "log": log or name}
        self.note(f"signals/failed.{name}", content)

    def first_failure(self) -> dict[str, Any] | None:
        """The earliest, since later ones tend to be its consequences."""
        failures = [self.read_note(f"signals/{name}") for name in self.signals() if name.startswith("failed.")]
        return min(filter(None, failures), key=lambda failure: failure["time"], default=None)


def is_aborted(signals: set[str]) -> bool:
    return bool({"cancelled", "stopped"} & signals) or any(name.startswith("failed.") for name in signals)
