"""Names a call of `fit` or `restore_checkpoint`, so that after a restart it gets its own checkpoint and no other.

A restarted run may skip calls, so their order says little. Two calls are the same if they have the same code, place,
model, adapted layers and arguments. In a loop, which may start further on, they must also start from the same weights.
"""

from __future__ import annotations

import functools
import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import cast

from tfx_flock.compat.patching import Patch, together
from tfx_flock.compat.table import Patches
from tfx_flock.frameworks.keras import adapted, variables
from tfx_flock.frameworks.keras.fits import Fit, Model
from tfx_flock.frameworks.tensorflow import datasets, tracing, workers
from tfx_flock.recovery import call_site
from tfx_flock.recovery.checkpointer import Checkpointer

_SAMPLED_BYTES = 4096
_NO_PART_OF_A_CALL = ("self", "callbacks", "verbose")


def install(patches: Patches) -> Patch:
    """Around all user code, since what it does before a `fit` can decide whether a checkpoint fits."""
    return together(tracing.install(patches), adapted.install(patches))


class Call:
    """One call of `fit` or `restore_checkpoint`, with the name that its checkpoint has."""

    def __init__(self, kind: str, model: Model, arguments: Mapping[str, object], checkpointer: Checkpointer) -> None:
        site, self._arguments = call_site.here(), arguments
        self.title, self.workers = f"The {kind} at {site}", workers.of(model)
        weights, optimizer = variables.weights(model), getattr(model, "optimizer", None)
        self._outline: list[object] = [
            checkpointer.code,
            adapted.digests(),
            site.lines,
            [datasets.outline(value) for value in site.loop_values],
            [type(part).__name__ for part in (*variables.layers(model), optimizer)],
            [weight.signature for weight in weights],
        ]
        if site.is_in_loop:
            samples = (weight.read()[:_SAMPLED_BYTES] for weight in weights if not weight.is_per_replica)
            self._outline += [list(map(zlib.crc32, samples)), variables.steps_taken(optimizer)]
        self._number = checkpointer.count(_digest(self._outline))

    @classmethod
    def of_fit(cls, fit: Fit, checkpointer: Checkpointer) -> Call:
        arguments = {name: value for name, value in fit.arguments.items() if name not in _NO_PART_OF_A_CALL}
        arguments["held out"] = datasets.held_out(arguments.get("x"), cast(float, arguments.get("validation_split")))
        return cls("fit", fit.model, arguments, checkpointer)

    @functools.cached_property
    def name(self) -> str:
        """Worked out only when needed, as it sums arrays."""
        arguments = {name: datasets.outline(value) for name, value in self._arguments.items()}
        return _digest([self._outline, arguments, self._number])


def _digest(outline: object) -> str:
    return hashlib.sha256(json.dumps(outline, sort_keys=True).encode()).hexdigest()[:24]
