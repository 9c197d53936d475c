"""Tell the rules whether a stream of plain tensors is a shard of the tokens, which it cannot show itself."""

from typing import Any

import torch
from torch import nn

from attnres_fx.applied import named_rules
from attnres_fx.errors import NotAppliedError, OptionError
from attnres_fx.internals.distributed import run_outside_graph, style_hooks
from attnres_fx.rules import Rule
from attnres_fx.rules.shards import Shards, is_distributed


def distribute_reads(model: nn.Module, mesh: Any, *, sequence_parallel: bool) -> None:
    """Replicate the read parameters over the tensor-parallel `mesh`, as DTensors.

    `sequence_parallel` says whether its ranks hold different tokens of the residual stream.
    """
    from torch.distributed.tensor import distribute_module

    rules = [module for module in model.modules() if isinstance(module, Rule)]
    if not rules:
        raise NotAppliedError(f"{type(model).__name__} has no reads. Call attnres_fx.apply(model) first.")
    if any(is_distributed(weight) for rule in rules for weight in rule.parameters()):
        raise OptionError(
            "The reads are distributed already. Call distribute_reads once, before fully_shard."
        )
    for rule in rules:
        distribute_module(rule, mesh)
        rule.shards = Shards(mesh, (sequence_parallel,) * mesh.ndim)


def notice_token_shards(owner: nn.Module, key: str) -> None:
    """Runs at the start of each call of a chain, as a model can be parallelised at any time."""
    if torch.distributed.is_available() and torch.distributed.is_initialized() and torch.is_grad_enabled():
        run_outside_graph(_notice, owner, key)


def _notice(owner: nn.Module, key: str) -> None:
    """The stream is split alike in all layers, so the first decides."""
    layers = (module for module in owner.modules() if key in vars(module).get("_attnres_layers", ()))
    first = next(layers, owner)
    rule = next((rule for _, rule in named_rules(first)), None)
    if rule is None or rule.shards is not None:
        return
    norms = [module for module in first.modules() if _may_read_stream(module, first, rule.site.width)]
    meshes = (hook.mesh for norm in norms for hook in style_hooks(norm) if hook.style == "SequenceParallel")
    if (mesh := next(meshes, None)) is None:
        rule.sharding_doubt = _doubt(first, norms)
        return
    for host in (first, *layers, owner):
        for name, child in host.named_children():
            for module in child.modules() if name.startswith("attnres_") else ():
                if isinstance(module, Rule):
                    module.shards = Shards(mesh, (True,))


def _may_read_stream(module: nn.Module, layer: nn.Module, width: int) -> bool:
    """Norms of the attention heads can be SequenceParallel too, and say nothing about tokens."""
    shapes = {tuple(weight.shape) for weight in module.parameters(recurse=False)}
    return shapes == {(width,)} if shapes else module in layer.children()


def _doubt(layer: nn.Module, norms: list[nn.Module]) -> str:
    """Signs of sequence parallelism by some other means than torch's own style."""
    for module in layer.modules():
        for hook in style_hooks(module):
            if hook.style != "SequenceParallel" and any(p.is_shard() and p.dim >= 0 for p in hook.placements):
                return f"A {hook.style} in {type(layer).__name__} shards a leading dimension"
    spread: list[Any] = list(filter(is_distributed, layer.parameters()))
    replicated = {weight for weight in spread if weight.placements[-1].is_replicate()}
    own = (
        weight for norm in norms if not isinstance(norm, Rule) for weight in norm.parameters(recurse=False)
    )
    if len(replicated) < len(spread) and any(weight in replicated for weight in own):
        return f"The norms of {type(layer).__name__} are replicated DTensors"
    return ""
