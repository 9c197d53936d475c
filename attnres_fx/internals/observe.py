"""Private names of torch that watching a running model needs."""

import copy
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

# Selective checkpointing replays saved ops by their order, so it must not see an observer's ops.
unseen_by_dispatch_modes = _disable_current_modes


def generated_namespaces() -> Iterator[dict[str, Any]]:
    """The globals of the code that Inductor has generated. It looks each kernel up there at each launch."""
    from torch._inductor.codecache import PyCodeCache

    return (vars(module) for module in PyCodeCache.modules if hasattr(module, "call"))


def uncompiled_copy(model: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy. One that kept `forward = torch.compile(model.forward)` would run the original."""
    copied = copy.deepcopy(getattr(model, "_orig_mod", model), memo)
    for module in copied.modules():
        if not hasattr(module, "_orig_mod") and hasattr(
            vars(module).get("forward"), "_torchdynamo_orig_callable"
        ):
            del module.forward
    return copied
