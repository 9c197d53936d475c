"""What Dynamo and export know about sizes, scalars and call targets."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true


def hint(value: object) -> float | None:
    """The number that `value` was while tracing, if it is one. Adds no guard."""
    if isinstance(value, torch.SymInt | torch.SymFloat):
        value = value.node.hint
    return float(value) if isinstance(value, int | float) else None


def specialise(value: Any) -> None:
    """Make Dynamo recompile when `value` differs from its hint."""
    (int if isinstance(value, torch.SymInt) else float)(value)


def always_equal(left: Any, right: Any) -> bool:
    """Whether two sizes are equal for every input. Adds no guard."""
    return statically_known_true(left == right)


def is_stock(target: Any) -> bool:
    """Whether a call target is torch's, Python's or einops', so that its name says what it computes."""
    if isinstance(target, str):
        return True
    module = getattr(getattr(target, "__objclass__", target), "__module__", None) or ""
    if module.startswith("torch._ops."):
        return module == "torch._ops.aten"
    return module.partition(".")[0] in ("torch", "_operator", "builtins", "einops")
