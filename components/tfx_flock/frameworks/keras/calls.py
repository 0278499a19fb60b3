"""One call of `fit` or `restore_checkpoint`: the name of its checkpoints, and the facts that identify it."""

from __future__ import annotations

from collections.abc import Mapping

from tfx_flock.frameworks.keras import facts, reachable, variables, version_2
from tfx_flock.frameworks.keras.fits import Model
from tfx_flock.frameworks.tensorflow import workers
from tfx_flock.recovery import call_site
from tfx_flock.recovery.checkpointer import Checkpointer
from tfx_flock.recovery.fingerprint import Fingerprint, digest

_OPEN_MODULES = ("builtins", "collections", "datetime", "numpy", "pathlib", "types")


class Call:
    """One call. A restarted run may skip calls, so its name has its place in the code and in the loops around it.

    Two calls may still get one name, and then only their facts tell them apart.
    """

    def __init__(self, kind: str, model: Model, arguments: Mapping[str, object], checkpointer: Checkpointer) -> None:
        site = call_site.here()
        self.title, self.workers = f"The {kind} at {site}", workers.of(model)
        self.name = name_at(site, checkpointer)
        self.older_names = version_2.names(site, model, arguments, checkpointer) if checkpointer.has_version_2 else []
        self.facts = facts.Facts()
        self.facts.add_modules(checkpointer.code)

    def fingerprint(self) -> Fingerprint:
        return self.facts.fingerprint()


def name_at(site: call_site.CallSite, checkpointer: Checkpointer) -> str:
    """For the next call there."""
    in_loops = reachable.Reach({"loop": reachable.scope_of(list(map(_as_told_apart, site.loop_values)))})
    place = digest([checkpointer.code.digest, site.lines, facts.digests_of(in_loops, names_inputs=True)])
    return digest([place, checkpointer.count(place)])


def _as_told_apart(value: object) -> object:
    """A library's object, such as a search's trial, may lead to much that is new in every process."""
    is_open = variables.is_users(type(value)) or type(value).__module__ in _OPEN_MODULES
    return value if is_open else type(value)
