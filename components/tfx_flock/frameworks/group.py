"""Whether a process has joined its peers through PyTorch or JAX, and the warning if it trains without them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tfx_flock.compat import table
from tfx_flock.frameworks.keras import random_state
from tfx_flock.frameworks.placement import Placement
from tfx_flock.recovery.fingerprint import Fingerprint
from tfx_flock.recovery.notice import NOTICE


@dataclass
class Group:
    """One process's part in a gang, as the patch sets of PyTorch and JAX see it."""

    placement: Placement
    say: Callable[[str], None]
    exchange: Callable[[Fingerprint], Fingerprint | None] = lambda _: None
    """Leaves this process's facts for a peer, and gives the peer's if they are there already. It never waits."""
    has_joined: bool = False
    has_warned: bool = False

    def watch(self, patches: table.Patches) -> None:
        for row in (table.TORCH, table.JAX, table.TRANSFORMERS):
            patches.install(row, self)

    def join(self, draws_apart: bool = True) -> None:
        """Under a library's own launcher each process draws numbers of its own, as for its batches."""
        if draws_apart and not self.has_joined:
            random_state.draw_all_apart(self.placement.rank)
        self.has_joined = True
        NOTICE.listen_again()  # JAX takes the signal when it joins.

    def warn(self, text: str) -> None:
        """Of separate models."""
        if self.placement.size > 1 and not self.has_warned:
            self.has_warned = True
            self.say(f"WARNING: {text}")
