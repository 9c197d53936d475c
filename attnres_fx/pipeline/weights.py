"""Gives each weight of the model to the stages that use it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from attnres_fx.internals.export import CHECKPOINT_WRAPPER


@dataclass(frozen=True)
class Slot:
    """Where a parameter or buffer is registered. A module reached by two paths gives equal slots."""

    module: nn.Module
    attribute: str
    path: str = field(compare=False)

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.attribute)

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """Every name of every parameter and buffer, in the order of the state dict."""
    slots = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for members in (nn.Module.named_parameters, nn.Module.named_buffers):
            for path, _ in members(module, prefix, recurse=False, remove_duplicate=False):
                slots[path.replace(CHECKPOINT_WRAPPER, "")] = Slot(module, path.rpartition(".")[2], path)
    return slots


def aliases_of(model: nn.Module) -> dict[str, list[str]]:
    """For each name, all the names of its tensor."""
    groups: dict[Tensor, list[str]] = {}
    for name, slot in slots_of(model).items():
        groups.setdefault(slot.tensor, []).append(name)
    return {name: names for names in groups.values() for name in names}


def replace_weights(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Tied weights stay tied."""
    slots, aliases = slots_of(model), aliases_of(model)
    for name, tensor in tensors.items():
        for alias in aliases[name]:
            setattr(slots[alias].module, slots[alias].attribute, tensor)


def share_out(aliases: Mapping[str, list[str]], used: Sequence[Collection[str]]) -> list[list[str]]:
    """The names on each stage. An unused one joins its alias or its neighbour, so none is lost in saving."""
    shares: list[list[str]] = [[] for _ in used]
    homes: dict[str, list[int]] = {}
    for stage, names in enumerate(used):
        for name in names:
            homes.setdefault(name, []).append(stage)
    neighbour = [0]
    for name in aliases:
        neighbour = next((homes[alias] for alias in (name, *aliases[name]) if alias in homes), neighbour)
        for stage in homes.setdefault(name, neighbour[:1]):
            shares[stage].append(name)
    return shares
