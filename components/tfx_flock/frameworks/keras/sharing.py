"""Finds state that training changes while the fit's data, or a fit in another thread, can reach it too.

Batches are made ahead of their steps, so a checkpoint of such state belongs to no one moment.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence

from tfx_flock.frameworks.keras import reachable, variables
from tfx_flock.frameworks.keras.python_state import Comparison
from tfx_flock.frameworks.keras.reachable import Reach
from tfx_flock.frameworks.tensorflow import datasets

_running: list[Sharing] = []


class Sharing:
    """What one fit may share. Make it before training changes anything. `reaches` are its callbacks' and model's."""

    def __init__(self, data: Sequence[object], reaches: Callable[[], list[Reach]]) -> None:
        self._sources = [source for each in data for source in datasets.python_sources(each)]
        self.reaches, self.other_fits = reaches, list[Sharing]()
        captured = [variable for each in data for variable in datasets.variables_of(each)]
        index = variables.VariableIndex().add({"captured": captured, **self.of_data().holders()})
        self._read = {each.key: zlib.crc32(each.read()) for each in index.variables.values()}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        for other in list(_running):
            other.other_fits.append(self)
            self.other_fits.append(other)
        _running.append(self)
        try:
            yield
        finally:
            _running.remove(self)

    def of_data(self) -> Reach:
        return Reach({"data": reachable.scope_of(self._sources)})

    def obstacle(self, comparisons: Collection[Comparison], found: variables.VariableIndex) -> str | None:
        for path, each in found.variables.items() if self._read else ():
            first = self._read.get(each.key)
            if first is not None and first != zlib.crc32(each.read()):
                return f"its data reads the variable {path}, which changes as it trains"
        for key, slot in (each for comparison in comparisons for each in comparison.now.slots.items()):
            if datasets.moves_on(slot.value):
                return f"{'.'.join(key)} is shuffled with a seed, and nothing shows how often it has been read"
        others = [("its data", self.of_data())]
        others += [("a fit in another thread", reach) for fit in self.other_fits for reach in fit.reaches()]
        for comparison in comparisons:
            for who, reach in others:
                if names := comparison.shared_with(reach):
                    return f"{names[0]} changes as it trains, and {who} uses it too"
        return None
