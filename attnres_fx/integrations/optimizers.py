"""Parameter groups that treat the reads apart."""

from typing import Any

from torch import nn

from attnres_fx.applied import named_rules
from attnres_fx.errors import NotAppliedError, OptionError
from attnres_fx.rules import Rule
from attnres_fx.saving.record import host_of


def param_groups(
    model: nn.Module,
    lr: float | None = None,
    *,
    weight_decay: float | None = None,
    read_lr: float | None = None,
) -> list[dict[str, Any]]:
    """The trainable parameters as hidden matrices, other weights and reads, leaving out empty groups.

    Only the first has `use_muon=True`. The reads take `read_lr`, or else `lr`, and no weight decay.
    A value left as None is the optimizer's own.
    """
    for name, value in (("lr", lr), ("weight_decay", weight_decay), ("read_lr", read_lr)):
        if value is not None and not value >= 0:
            raise OptionError(f"{name}={value!r} is out of range. Pass a number of at least 0.")
    rules = named_rules(model)
    if not rules:
        raise NotAppliedError(f"{type(model).__name__} has no reads. Call attnres_fx.apply(model) first.")
    reads = {
        weight for module in model.modules() if isinstance(module, Rule) for weight in module.parameters()
    }
    hidden = _hidden_matrices(model, {host_of(path) for path, _ in rules}) - reads
    shared = {"lr": lr, "weight_decay": weight_decay}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = (
        (hidden, {**shared, "use_muon": True}),
        (set(trained) - hidden - reads, {**shared, "use_muon": False}),
        (reads, {"lr": lr if read_lr is None else read_lr, "weight_decay": 0.0, "use_muon": False}),
    )
    return [
        {"params": params, **{name: value for name, value in settings.items() if value is not None}}
        for members, settings in groups
        if (params := [weight for weight in trained if weight in members])
    ]


def _hidden_matrices(model: nn.Module, hosts: set[str]) -> set[nn.Parameter]:
    """The matrices of the modules that write, less any embedding and the head."""
    inside = {
        weight for host in hosts for weight in model.get_submodule(host).parameters() if weight.dim() == 2
    }
    edges: list[nn.Module] = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    if "" in hosts:  # the chain is written in the model's own forward, so its head is inside too
        edges += [child for child in model.children() if isinstance(child, nn.Linear)][-1:]
    return inside.difference(*(module.parameters() for module in edges))
