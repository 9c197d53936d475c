"""Copies of a model that share its weights' memory, to compare residual designs on the same weights."""

from typing import Any

from torch import Tensor, nn

from attnres_fx.api import apply
from attnres_fx.applied import options_of
from attnres_fx.internals.observe import uncompiled_copy
from attnres_fx.live.plant import uproot
from attnres_fx.rules import Rule, State
from attnres_fx.trace.inputs import ExampleInputs


class PlainSum(Rule):
    """The ordinary residual, as a module that hooks can watch."""

    keeps_function = True

    def forward(self, update: Tensor, stream: Tensor, state: State) -> tuple[Tensor, State]:
        read = stream + update
        return read, (read,)


def twin_of(model: nn.Module) -> nn.Module:
    """Has gradients and buffers of its own, so running it leaves the model's training as it was."""
    shared: dict[int, Any] = {
        id(weight): nn.Parameter(weight.detach(), weight.requires_grad) for weight in model.parameters()
    }
    return uncompiled_copy(model, shared)


def unrewritten(model: nn.Module) -> nn.Module:
    """A twin as the model was before `apply`."""
    twin = twin_of(model)
    for module in list(twin.modules()):
        for name in [name for name, child in module.named_children() if isinstance(child, Rule)]:
            delattr(module, name)
        if "_attnres_entries" in vars(module):
            uproot(module)
        for name in [name for name in vars(module) if name.startswith("_attnres")]:
            delattr(module, name)
    return twin


def plain_twin(model: nn.Module, example_inputs: ExampleInputs = None, **options: Any) -> nn.Module:
    """The model, rewritten or not, with plain residuals that `diagnose` can watch. Copies no weight."""
    if applied := options_of(model):
        options = {"chains": applied.chains, "post_norm": applied.post_norm} | options
    options["rule"] = PlainSum
    return apply(unrewritten(model), example_inputs, **options)
