"""A read is computed in at least fp32, whatever the dtypes of its operands and whatever autocast says."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def wide_dtype(tensors: Iterable[Tensor | None], least: torch.dtype = torch.float32) -> torch.dtype:
    for tensor in tensors:
        if tensor is not None and tensor.dtype is not least:
            least = torch.promote_types(least, tensor.dtype)
    return least


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # a read of one token is bound by op count


def direction_of(query: Tensor, gain: Tensor | None, dtype: torch.dtype) -> Tensor:
    return cast(query, dtype) if gain is None else cast(cast(query, dtype) * gain, dtype)


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    kind = "cpu" if tensor.is_cpu else tensor.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()
