"""Decides whether a journal's scores still mean the same to the search that wants to resume it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from tfx_flock import jsonable
from tfx_flock.search import events
from tfx_flock.search.events import Event, Signature
from tfx_flock.search.space import Space

_WAY_OUT = (
    "Undo the change, or give Search(directory=...) a new place. "
    "Tuner(warm_start=...) carries the best points over without their scores."
)


def refusal(before: Signature, now: Signature) -> str | None:
    """Why a search with the signature `now` may not continue one with the signature `before`."""
    changes = [f"oracle: was {before.oracle}, now {now.oracle}"] if before.oracle != now.oracle else []
    if before.objective != now.objective:
        changes.append(f"objective: was {jsonable.dump(before.objective)}, now {jsonable.dump(now.objective)}")
    old, new = ({entry.identity: entry.definition for entry in signature.space} for signature in (before, now))
    changes += [
        f"{name}: was {old.get(name, 'absent')}, now {new.get(name, 'absent')}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]
    if not changes and list(old) != list(new):
        changes.append(f"order of hyperparameters: was {list(old)}, now {list(new)}")
    data = [
        f"input {key}: was {before.data.get(key)}, now {now.data.get(key)}"
        for key in {**before.data, **now.data}
        if before.data.get(key) != now.data.get(key)
    ]
    if not changes and not data:
        return None
    advice = " A search that starts with Search(data_version=...) compares that label instead." if data else ""
    return _message(changes + data) + advice


def doubts(history: Sequence[Event], run: str, code: str | None, config: str | None) -> list[str]:
    """Why scores of earlier runs may not compare with this one's. They hold for as long as such scores do."""
    opened, counts = None, Counter[str]()
    for event in history:
        opened = event if isinstance(event, events.Opened) else opened
        if isinstance(event, events.Finished) and event.outcome.is_scored and opened and opened.run != run:
            counts["unknown"] += opened.code is None and code is not None
            counts["code"] += opened.code not in (code, None)
            counts["config"] += opened.config != config
    advice = "Their scores are kept all the same. If they no longer compare, give Search(directory=...) a new place."
    texts = {
        "code": "YOUR CODE HAS CHANGED since {} of the trials that are taken over were scored.",
        "config": "custom_config has changed since {} of the trials that are taken over were scored.",
        "unknown": "It is not on record which code scored {} of the trials that are taken over.",
    }
    return [f"{texts[kind].format(count)} {advice}" for kind, count in counts.items() if count]


class InheritedSpace:
    """The hyperparameters that trials of earlier runs declared. Only a trial can show that one has changed."""

    def __init__(self, history: Sequence[Event], opened: events.Opened) -> None:
        definitions: dict[str, set[str]] = defaultdict(set)
        for event in history:
            if isinstance(event, events.Opened) and event.run == opened.run:
                break
            learnt = event.space if isinstance(event, events.Proposed | events.Declared | events.Settled) else []
            declared = event.declarations if isinstance(event, events.Declared | events.Finished) else []
            for entry in learnt + declared:
                definitions[entry.identity].add(entry.definition)
        for entry in opened.signature.space:
            definitions.pop(entry.identity, None)
        # A range that depends on other values has had several definitions, and may have more.
        self._fixed = {name: next(iter(seen)) for name, seen in definitions.items() if len(seen) == 1}

    def refusal(self, declarations: Space) -> str | None:
        changes = [
            f"{entry.identity}: was {self._fixed[entry.identity]}, now {entry.definition}"
            for entry in declarations
            if self._fixed.get(entry.identity, entry.definition) != entry.definition
        ]
        return _message(changes) if changes else None


def _message(changes: list[str]) -> str:
    listed = "".join(f"  {change}\n" for change in changes)
    return f"The state directory holds a different search, whose scores cannot be reused:\n{listed}{_WAY_OUT}"
