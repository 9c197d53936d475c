"""Which of autograd's modes is running."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad


def needs_plain_backward(tensors: Iterable[Tensor]) -> bool:
    """Whether autograd records, outside `torch.func` and forward mode, which need more than a backward."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
