"""Run a model on the meta device: activations are real, so Python can branch on them, and weights are not."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnres_fx.passes.graph import function_name

# Up to this size a tensor is cheaper to fill in than to reason about.
_SMALL = 1 << 16


def is_weightless(model: nn.Module) -> bool:
    """Offloaded weights are on the meta device too, but accelerate's hooks fetch those."""
    offloaded = any(hasattr(module, "_hf_hook") for module in model.modules())
    return not offloaded and any(parameter.is_meta for parameter in model.parameters())


class Weightless(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function_name(func) == "get":
            result = func(*args)
            return _off_meta(result) if isinstance(result, torch.device) else result
        args, kwargs = _map((args, kwargs or {}), _off_meta)
        tensors: list[Tensor] = []
        _map((args, kwargs), lambda value: tensors.append(value) if isinstance(value, Tensor) else None)
        if function_name(func) == "to" and tensors[0].is_meta:  # a large weight stays where it is
            return args[0].to(func(torch.empty(0, dtype=args[0].dtype), *args[1:], **kwargs).dtype)
        if len({tensor.is_meta for tensor in tensors}) < 2:
            return func(*args, **kwargs)
        args, kwargs = _map((args, kwargs), _on_meta)
        if "grouped_mm" in function_name(func):  # its meta kernel takes only the dtype that a GPU's does
            return _filled(func(*(matrix.bfloat16() for matrix in args[:2]), *args[2:], **kwargs)).to(
                args[0].dtype
            )
        result = func(*args, **kwargs)
        if function_name(func) == "getitem" and tensors[0].is_meta and result.numel() > _SMALL * 16:
            return result  # one expert's weights, say
        return _filled(result) if isinstance(result, Tensor) else _map(result, _filled)


def _map(values: Any, function: Any) -> Any:
    if type(values) in (tuple, list):
        return type(values)(_map(value, function) for value in values)
    if type(values) is dict:
        return {key: _map(value, function) for key, value in values.items()}
    return function(values)


def _off_meta(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu") if value.type == "meta" else value
    return _filled(value) if isinstance(value, Tensor) and value.numel() <= _SMALL else value


def _on_meta(value: Any) -> Any:
    """A scalar mixes with any device, and an index needs its value."""
    return value.to("meta") if isinstance(value, Tensor) and value.dim() else value


def _filled(value: Any) -> Any:
    return torch.zeros_like(value, device="cpu") if isinstance(value, Tensor) and value.is_meta else value
