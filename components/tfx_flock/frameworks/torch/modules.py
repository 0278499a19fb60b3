"""All that training changes in a PyTorch module, which is more than its `state_dict`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypedDict

from tfx_flock.frameworks.torch import tensors

if TYPE_CHECKING:
    import torch


class ModuleState(TypedDict):
    """Each part is by the name of a tensor or of a submodule."""

    state_dict: dict[str, object]
    buffers: dict[str, torch.Tensor]
    """Those that `state_dict` leaves out."""
    gradients: dict[str, torch.Tensor | None]
    """A loop may be in the middle of accumulating them."""
    frozen: list[str]
    numbers: dict[str, dict[str, object]]
    """Such as `training`, or a dropout's rate."""


def is_module(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def submodules(thing: torch.nn.Module) -> list[torch.nn.Module]:
    return list(thing.modules())[1:] if is_module(thing) else []


def parts_unknown_to_keras(layer: torch.nn.Module) -> dict[str, object]:
    """On PyTorch a Keras layer is a module, and keeps its tensors and other modules apart from its attributes."""
    if not is_module(layer):
        return {}
    parts = (*layer.named_buffers(recurse=False), *layer.named_parameters(recurse=False), *layer.named_children())
    return {name: each for name, each in parts if not name.endswith("torch_params")}


def capture(module: torch.nn.Module) -> ModuleState:
    state, parameters = dict(module.state_dict()), dict(module.named_parameters())
    return {
        "state_dict": state,
        "buffers": {name: each for name, each in module.named_buffers() if name not in state},
        "gradients": {name: gradient_of(each) for name, each in parameters.items()},
        "frozen": [name for name, each in parameters.items() if not each.requires_grad],
        "numbers": {name: _numbers(each) for name, each in module.named_modules()},
    }


def restore(module: torch.nn.Module, saved: ModuleState) -> None:
    state = module.state_dict()  # It carries the versions of its layers.
    if state.keys() != saved["state_dict"].keys():
        raise LookupError(f"{min(state.keys() ^ saved['state_dict'].keys())} is in only one of the two modules")
    state.update(saved["state_dict"])
    module.load_state_dict(state)
    for name, buffer in saved["buffers"].items():
        path, _, attribute = name.rpartition(".")
        present = getattr(owner := module.get_submodule(path), attribute)
        setattr(owner, attribute, buffer if present is None else tensors.refill(present, buffer))
    frozen = set(saved["frozen"])
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in frozen).grad = saved["gradients"][name]
    for name, each in module.named_modules():
        for attribute, number in saved["numbers"][name].items() - _numbers(each).items():
            setattr(each, attribute, number)


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """An embedding's sparse gradient cannot be stored, so one that is being accumulated is lost."""
    return None if tensor.grad is None or tensor.grad.is_sparse else tensor.grad


def _numbers(module: torch.nn.Module) -> dict[str, object]:
    own = {**vars(module), "training": module.training}  # A scripted module keeps that elsewhere.
    return {name: each for name, each in own.items() if name[0] != "_" and type(each) in (bool, int, float)}
