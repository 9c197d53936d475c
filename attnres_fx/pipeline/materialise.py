"""Brings a rank's share of the weights onto its device, and initialises those that had no memory."""

import copy
import zlib
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor, nn

from attnres_fx.internals.export import version
from attnres_fx.pipeline.weights import replace_weights, slots_of

_BLANK_VERSION = "attnres_blank_version"


@torch.no_grad()
def materialise(
    model: nn.Module, names: Collection[str], device: torch.device, initial: Mapping[str, float]
) -> None:
    """Changes the model's named weights in place, and leaves the others where they are."""
    slots = slots_of(model)
    if absent := [name for name in names if slots[name].tensor.is_meta]:
        tensors = _initialised(model, absent, device)
        for name in tensors.keys() & initial.keys():
            tensors[name].fill_(initial[name])
        replace_weights(model, tensors)
    for name in names:
        slots[name].tensor.data = slots[name].tensor.to(device)


def is_blank(tensor: Tensor) -> bool:
    """Whether a materialised weight has yet to get its values."""
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return getattr(tensor, _BLANK_VERSION, None) == version(tensor)


def _blank(like: Tensor, device: torch.device | str) -> Tensor:
    tensor = torch.full_like(like, torch.nan if like.is_floating_point() else 0, device=device)
    if isinstance(like, nn.Parameter):
        tensor = nn.Parameter(tensor, like.requires_grad)
    if not like.is_floating_point():
        setattr(tensor, _BLANK_VERSION, version(tensor))
    return tensor


def _initialised(model: nn.Module, names: Collection[str], device: torch.device) -> dict[str, Tensor]:
    """Runs the model's own initialisers on a copy in which only the named weights are real."""
    tensors = {name: slot.tensor for name, slot in slots_of(model).items()}
    wanted = {tensors[name] for name in names}
    stand_ins = {id(old): _blank(old, device if old in wanted else "meta") for old in set(tensors.values())}
    skeleton = copy.deepcopy(model, stand_ins)
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        _reset(skeleton, str(torch.initial_seed()), device, None)
    slots = slots_of(skeleton)
    return {name: slots[name].tensor for name in names}


def _reset(module: nn.Module, name: str, device: torch.device, init_weights: Callable | None) -> None:
    init_weights = getattr(module, "_init_weights", init_weights)  # the convention of Hugging Face and timm
    for child_name, child in module.named_children():
        _reset(child, f"{name}.{child_name}", device, init_weights)
    # Seeded by name, a layer starts the same in every layout, and unlike the layers of other ranks.
    seed = torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed
    seed(zlib.crc32(name.encode()))
    for method in ("reset_parameters", "_reset_parameters"):
        if hasattr(module, method):
            getattr(module, method)()
    if init_weights:
        init_weights(module)
