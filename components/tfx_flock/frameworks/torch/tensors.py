"""PyTorch's tensors as bytes, with no pickle. Nothing here imports PyTorch before other code has."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, cast

import numpy as np

from tfx_flock.jsonable import JsonObject

if TYPE_CHECKING:
    import torch


def is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16, so small floats become float32."""
    plain = tensor.detach().cpu()
    return np.asarray((plain.float() if plain.is_floating_point() and plain.itemsize < 4 else plain).numpy())


def to_bytes(tensor: torch.Tensor) -> tuple[JsonObject, memoryview]:
    """Raises TypeError for a sparse, quantized or distributed one."""
    import torch

    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError(type(tensor))
    about: JsonObject = {
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(tensor.shape),
        "device": str(tensor.device),
        "is_trained": tensor.requires_grad and tensor.is_leaf,
    }
    flat = tensor.detach().cpu().reshape(-1)
    flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return about, flat.view(torch.uint8).numpy().data


def from_bytes(about: JsonObject, data: bytes, _like: object = None) -> torch.Tensor:
    import torch

    dtype = getattr(torch, cast(str, about["dtype"]))
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(about["shape"]).to(about["device"]).requires_grad_(about["is_trained"])


def refill(present: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """`present` with the numbers of `value` if it can hold them, or else `value`."""
    if (present.shape, present.dtype) != (value.shape, value.dtype):
        return value
    present.data.copy_(value.detach())
    return present
