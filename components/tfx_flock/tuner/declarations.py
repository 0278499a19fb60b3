"""The hyperparameters that a worker knows of, and those that its trials declare beyond them."""

from __future__ import annotations

import threading

import keras_tuner
from keras_tuner.engine.hyperparameters import HyperParameter

from tfx_flock.schedulers import space
from tfx_flock.search import messages
from tfx_flock.search.space import Declaration, Space
from tfx_flock.tuner.gang_client import GangClient

_QUIET_SECONDS = 1.0


class KnownSpace:
    """A worker's copy of the search's space."""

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


class Declarer:
    """Tells the coordinator of the hyperparameters that one trial declares, which `hps` collects."""

    def __init__(
        self,
        hps: keras_tuner.HyperParameters,
        known: KnownSpace,
        client: GangClient,
        lease: messages.Lease,
        is_awaited: bool,
    ) -> None:
        self._hps, self._known, self._client, self._lease = hps, known, client, lease
        self._given = self._told = len(hps.space)
        self._variants: Space = []
        self.is_awaited = is_awaited
        """Whether the other workers wait to hear which hyperparameters this trial declares."""
        if is_awaited:
            self._release_when_quiet(self._given)

    def declarations(self) -> Space:
        return space.to_declarations(self._hps.space[self._given :]) + self._variants

    def on_declaration(self, hp: HyperParameter) -> None:
        self._variants += filter(None, [self._known.new_variant(hp)])
        if len(self._hps.space) > self._told:
            self._told = len(self._hps.space)
            self._client.tell(messages.Declare(*self._lease.fields, self.declarations(), is_complete=False))

    def release_other_workers(self) -> None:
        """Call it once the trial has probably declared all that it will."""
        if self.is_awaited:
            self.is_awaited = False
            self._client.tell(messages.Declare(*self._lease.fields, self.declarations()))

    def _release_when_quiet(self, size: int) -> None:
        """A trial that never calls `fit` or reports gives no other sign that it has declared all it will."""

        def check() -> None:
            if 0 < (now := len(self._hps.space)) == size:
                self.release_other_workers()
            elif self.is_awaited:
                self._release_when_quiet(now)

        timer = threading.Timer(_QUIET_SECONDS, check)
        timer.daemon = True
        timer.start()
