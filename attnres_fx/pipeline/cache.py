"""The values that stages on one rank share while a microbatch is in flight."""

from collections import defaultdict

import torch
from torch import Tensor

from attnres_fx.errors import PipelineError
from attnres_fx.passes.partition import Value


class Cache:
    """Each value is one autograd leaf, on which the gradients of all its readers add up.

    Backward visits a microbatch's stages from last to first. So the sum is complete when it reaches the
    stage that made or received the value, which takes it out.
    """

    def __init__(self) -> None:
        self.microbatches: dict[int, dict[str, Tensor]] = defaultdict(dict)

    def put(self, microbatch: int, value: Value, tensor: Tensor, has_backward: bool) -> None:
        if (tensor.shape, tensor.dtype) != (value.like.shape, value.like.dtype):
            raise PipelineError(
                f"A stage made {tensor.dtype} {list(tensor.shape)} where the next one expects "
                f"{value.like.dtype} {list(value.like.shape)}. Cast the model, not its stages."
            )
        if tensor.requires_grad and has_backward and not value.needs_grad:
            raise PipelineError(
                "A weight or an input needs a gradient that it did not need when the plan was made, and "
                "no stage would send it back. Unfreeze it first, then partition."
            )
        leaf = laid_out(tensor.detach(), value).requires_grad_(value.needs_grad and has_backward)
        self.microbatches[microbatch][value.name] = leaf

    def get(self, microbatch: int, name: str) -> Tensor:
        return self.microbatches[microbatch][name]

    def add_gradient(self, microbatch: int, value: Value, gradient: Tensor) -> None:
        leaf = self.get(microbatch, value.name)
        leaf.grad = gradient if leaf.grad is None else gradient.add_(leaf.grad)

    def take_gradient(self, microbatch: int, value: Value) -> Tensor | None:
        """Frees the value."""
        leaves = self.microbatches[microbatch]
        leaf = leaves.pop(value.name)
        if not leaves:
            del self.microbatches[microbatch]
        gradient = torch.zeros_like(leaf) if value.needs_grad and leaf.grad is None else leaf.grad
        release(leaf)
        return gradient

    def drop(self, microbatch: int) -> None:
        for leaf in self.microbatches.pop(microbatch, {}).values():
            release(leaf)

    def clear(self) -> None:
        for microbatch in list(self.microbatches):
            self.drop(microbatch)


def release(tensor: Tensor) -> None:
    """Frees the memory now: a kept loss, a traceback or a finished send may hold the object for longer."""
    tensor.grad = None
    tensor.data = tensor.new_empty(0)


def laid_out(tensor: Tensor, value: Value) -> Tensor:
    if tensor.stride() == value.like.stride():
        return tensor
    return torch.empty_like(value.like, device=tensor.device).copy_(tensor)


def on_the_wire(tensor: Tensor, value: Value) -> Tensor:
    """The tensor's memory as a contiguous tensor, which is all that backends send."""
    order = sorted(range(tensor.dim()), key=value.like.stride, reverse=True)
    return laid_out(tensor.detach(), value).permute(order).detach()
