"""Which of autograd's modes is running."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is on. They need more of a function than its backward."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_plain_backward(tensors: Iterable[Tensor | None]) -> bool:
    if not torch.is_grad_enabled() or is_transformed():
        return False
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)
