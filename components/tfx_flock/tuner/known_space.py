"""A worker's copy of the search's space."""

from __future__ import annotations

from keras_tuner.engine.hyperparameters import HyperParameter

from tfx_flock.schedulers import space
from tfx_flock.search.space import Declaration, Space


class KnownSpace:
    def __init__(self, initial_size: int) -> None:
        self.hps: list[HyperParameter] = []
        self._initial_size = initial_size
        self._late: dict[str, set[str]] = {}

    def learn(self, entries: Space) -> None:
        for entry in entries[max(0, self._initial_size - len(self.hps)) :]:
            self._late.setdefault(entry.name, set()).add(entry.identity + entry.definition)
        self.hps += space.from_declarations(entries) if entries else []

    def new_variant(self, hp: HyperParameter) -> Declaration | None:
        """If a trial declares a late hyperparameter in a way not seen before, which a resumed search must check."""
        if hp.name not in self._late:
            return None
        (entry,) = space.to_declarations([hp])
        if (variant := entry.identity + entry.definition) in self._late[hp.name]:
            return None
        self._late[hp.name].add(variant)
        return entry
