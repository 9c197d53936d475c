"""What the arms on the chain and on whole models share."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import attnres_fx
from bench.cases import Case

CHECKED_TOKENS = 64

# These peers' autograd functions launch their own kernels, and are run as their authors run them.
_UNCOMPILED = ("copies", "fla", "fla-gluon", "liger")


@dataclass
class Arm:
    """One way to run a case."""

    model: nn.Module
    step: Callable[[], object]  # what is timed
    results: Callable[[], dict[str, Tensor]]  # from the same compiled code
    expected: Callable[[], dict[str, Tensor]]
    replay: bool  # time it as a CUDA graph, so that it does not pay for Python
    facts: dict[str, float] = field(default_factory=dict)


def dtype_of(case: Case) -> torch.dtype:
    return torch.bfloat16 if case.dtype == "bfloat16" else torch.float32


def precision(case: Case) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(case.device, torch.bfloat16, enabled=case.dtype == "autocast")


def read_parameters(case: Case) -> tuple[list[Tensor], list[Tensor]]:
    """Queries and gains as training might leave them, the same for every arm."""
    noise = torch.randn(2, case.writes, case.width, generator=torch.Generator().manual_seed(1))
    matrices = noise[0] * case.width**-0.5, 1 + 0.3 * noise[1]
    queries, gains = ([row.to(case.device, dtype_of(case), copy=True) for row in rows] for rows in matrices)
    return queries, gains


def rewrite(model: nn.Module, example: Any, case: Case, **options: Any) -> dict[str, float]:
    start = time.perf_counter()
    attnres_fx.apply(model, example, block_size=case.block_size, **options)
    facts = {"apply_seconds": time.perf_counter() - start}
    with torch.no_grad():
        for suffix, values in zip(("query", "gain"), read_parameters(case), strict=True):
            for parameter, value in zip(parameters_named(model, suffix), values, strict=True):
                parameter.copy_(value)
    return facts


def parameters_named(model: nn.Module, *parts: str) -> list[nn.Parameter]:
    return [value for name, value in model.named_parameters() if set(parts) & set(name.split("."))]


def read_gradients(model: nn.Module) -> dict[str, Tensor]:
    groups = {"queries": ("query", "queries"), "gains": ("gain", "gains")}
    found = {name: parameters_named(model, *parts) for name, parts in groups.items()}
    return {name: torch.stack([value.grad for value in values]) for name, values in found.items() if values}


def compiled(model: nn.Module, arm: str) -> Any:
    if arm.endswith("-eager") or arm in _UNCOMPILED:
        return model
    backend = "attnres" if arm.startswith("ours") else "inductor"
    options = {"attnres.recompute": True} if arm == "ours-lean" else None
    return torch.compile(model, backend=backend, options=options, fullgraph=True, dynamic=False)
