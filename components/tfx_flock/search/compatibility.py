"""Decides whether a journal's scores still mean the same to the search that wants to resume it."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tfx_flock.search.journal import Event
from tfx_flock.search.ledger import Ledger, Space

_WAY_OUT = (
    "Undo the change, or give Search(directory=...) a new place. "
    "Tuner(warm_start=...) carries the best points over without their scores."
)


def identity(entry: dict[str, Any]) -> str:
    """A hyperparameter is its name under its conditions."""
    conditions = (condition["config"] for condition in entry["config"]["conditions"])
    return str(entry["config"]["name"]) + "".join(f" if {c['name']} in {c['values']}" for c in conditions)


def definition(entry: dict[str, Any]) -> str:
    fields = {k: v for k, v in entry["config"].items() if k not in ("name", "conditions") and v is not None}
    return f"{entry['class_name']}({', '.join(f'{name}={value!r}' for name, value in sorted(fields.items()))})"


def refusal(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    """Why a search with the signature `now` may not continue one with the signature `before`."""
    now = json.loads(json.dumps(now))
    changes = [
        f"{key}: was {before[key]}, now {now[key]}" for key in ("oracle", "objective") if before[key] != now[key]
    ]
    old, new = ({identity(e): definition(e) for e in signature["space"]} for signature in (before, now))
    changes += [
        f"{name}: was {old.get(name, 'absent')}, now {new.get(name, 'absent')}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]
    if not changes and list(old) != list(new):
        changes.append(f"order of hyperparameters: was {list(old)}, now {list(new)}")
    data = [
        f"input {key}: was {before['data'].get(key)}, now {now['data'].get(key)}"
        for key in {**before["data"], **now["data"]}
        if before["data"].get(key) != now["data"].get(key)
    ]
    if not changes and not data:
        return None
    advice = " A search that starts with Search(data_version=...) compares that label instead." if data else ""
    return _message(changes + data) + advice


class InheritedSpace:
    """Hyperparameters that trials of earlier runs declared. Only a trial can show that one has changed."""

    def __init__(self, events: Sequence[Event], ledger: Ledger, run: str) -> None:
        definitions: dict[str, set[str]] = defaultdict(set)
        for event in events:
            if event["event"] == "opened" and event["run"] == run:
                break
            for entry in [*event.get("space", ()), *event.get("declarations", ())]:
                definitions[identity(entry)].add(definition(entry))
        for entry in ledger.opened.get("signature", {}).get("space", ()):
            definitions.pop(identity(entry), None)
        # A range that depends on other values has had several definitions, and may have more.
        self._fixed = {name: next(iter(seen)) for name, seen in definitions.items() if len(seen) == 1}

    def refusal(self, declarations: Space) -> str | None:
        changes = [
            f"{identity(entry)}: was {self._fixed[identity(entry)]}, now {definition(entry)}"
            for entry in declarations
            if self._fixed.get(identity(entry), definition(entry)) != definition(entry)
        ]
        return _message(changes) if changes else None


def _message(changes: list[str]) -> str:
    listed = "".join(f"  {change}\n" for change in changes)
    return f"The state directory holds a different search, whose scores cannot be reused:\n{listed}{_WAY_OUT}"
