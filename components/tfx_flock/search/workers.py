"""Which workers exist, and when each was last heard from. None of it outlives a coordinator."""

from __future__ import annotations

from collections.abc import Callable

from tfx_flock.search.messages import slot_of


class Workers:
    """The workers that a coordinator knows of."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._heard: dict[str, float] = {}
        self._by_slot: dict[str, str] = {}
        self._retired: set[str] = set()
        self.between_trials: set[str] = set()
        """Workers that have asked for a trial since they last held one."""

    def __len__(self) -> int:
        return len(self._heard)

    def enrol(self, worker: str) -> str | None:
        """Returns the worker that this one replaces, if any."""
        slot = slot_of(worker)
        previous = self._by_slot.get(slot)
        self._by_slot[slot] = worker
        self._heard[worker] = self._clock()
        if previous is None or previous == worker:
            return None
        self.retire(previous)
        return previous

    def hear(self, worker: str) -> None:
        if worker in self._heard:
            self._heard[worker] = self._clock()

    def hear_all(self) -> None:
        self._heard = dict.fromkeys(self._heard, self._clock())

    def retire(self, worker: str) -> None:
        self._retired.add(worker)
        self._heard.pop(worker, None)

    def is_retired(self, worker: str) -> bool:
        return worker in self._retired

    def silence(self, worker: str) -> float:
        return self._clock() - self._heard[worker]

    def present(self, within: float) -> list[str]:
        return [worker for worker in self._heard if self.silence(worker) <= within]
