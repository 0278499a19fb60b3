"""PyTorch's process-wide random generators. Each function does nothing until other code has imported PyTorch."""

from __future__ import annotations

import base64
import sys
from collections.abc import Mapping

from tfx_flock.jsonable import Json

CPU, GPU = "torch", "torch on the GPU"

_our_seeds: set[int] = set()


def seed(number: int) -> None:
    if torch := sys.modules.get("torch"):
        torch.manual_seed(number)
        _our_seeds.clear()
        _our_seeds.add(torch.initial_seed())


def seed_unless_users(number: int) -> None:
    if (torch := sys.modules.get("torch")) and torch.initial_seed() in _our_seeds:
        seed(number)


def capture() -> dict[str, str]:
    if not hasattr(torch := sys.modules.get("torch"), "get_rng_state"):  # Another thread may be importing it.
        return {}
    assert torch is not None
    states = {CPU: torch.get_rng_state()}
    if torch.cuda.is_initialized():
        states[GPU] = torch.cuda.get_rng_state()
    return {name: base64.b64encode(state.numpy()).decode() for name, state in states.items()}


def restore(saved: Mapping[str, Json]) -> None:
    if torch := sys.modules.get("torch"):
        for name, owner in ((CPU, torch), (GPU, torch.cuda)):
            if isinstance(text := saved.get(name), str):
                owner.set_rng_state(torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8))
