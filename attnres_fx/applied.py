"""The record that a rewrite leaves on a model, and the ways to look things up by it."""

import re
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from attnres_fx.errors import AlreadyAppliedError, NotAppliedError, OptionError
from attnres_fx.options import Options
from attnres_fx.rules import AttnRes, Rule

_REWRITTEN: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Applied:
    """Kept on the model that `apply` was given, as `_attnres`."""

    def __init__(self, options: Options, parts: Iterable[nn.Module]) -> None:
        self.options = options
        # Holding the model itself would make a cycle, and `del model` would no longer free its weights.
        self._parts = weakref.WeakSet(parts)
        _REWRITTEN.update(self._parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return Applied, (self.options, list(self._parts))


def check_rewritable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise OptionError(f"The model is a {type(model).__name__}. Pass an instance of torch.nn.Module.")
    if named_rules(model):
        raise AlreadyAppliedError(
            f"{type(model).__name__} is rewritten already. For other options, rewrite a fresh copy."
        )


def is_sharded(weight: Tensor) -> bool:
    """Whether this rank holds only a part: under DTensor, FSDP1, or ZeRO-3 outside `GatheredParameters`."""
    marked = hasattr(weight, "device_mesh") or hasattr(weight, "_fsdp_flattened")
    return marked or getattr(weight, "ds_numel", weight.numel()) != weight.numel()


def options_of(model: nn.Module) -> Options | None:
    """The options of the rewrite that the model, or a model wrapped in it, went through."""
    records = (vars(module).get("_attnres") for module in model.modules())
    return next((record.options for record in records if record is not None), None)


def belongs_to_rewritten_model(tensors: Iterable[object]) -> bool:
    wanted = {id(tensor) for tensor in tensors if isinstance(tensor, Tensor)}
    return any(id(weight) in wanted for part in list(_REWRITTEN) for weight in part.parameters())


def rewritten_modules() -> Iterator[nn.Module]:
    return (module for part in list(_REWRITTEN) for module in part.modules())


def named_rules(model: nn.Module) -> list[tuple[str, Rule]]:
    """The module of each write with its path, chain by chain and in depth order."""
    rules = [(path, module) for path, module in model.named_modules() if isinstance(module, Rule)]
    # PEFT wraps the original and a copy for each adapter, and shows the attributes of the one in use.
    slots = {path: re.split(r"\.(?:original_module|modules_to_save)\b", path)[0] for path, _ in rules}
    rules = [(path, rule) for path, rule in rules if model.get_submodule(slots[path]).site is rule.site]
    return sorted(rules, key=lambda item: (item[1].site.chain, item[1].site.index))


def queries(model: nn.Module) -> list[nn.Parameter]:
    """The query of each read, in depth order."""
    found = [rule.query for _, rule in named_rules(model) if isinstance(rule, AttnRes)]
    if not found:
        raise NotAppliedError(
            f"{type(model).__name__} has no AttnRes reads. Call attnres_fx.apply(model) first."
        )
    return found
