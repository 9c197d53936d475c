"""What an op does to a residual stream.

The chain finder asks about graph nodes and the tracker about live calls, so both get the same answer.
Arguments are tensors, Python values, or bare nodes where a graph has no shapes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

CASTS = frozenset(
    {"to", "_to_copy", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"}
    | {"contiguous", "clone", "alias", "requires_grad_"}
)
RESHAPES = frozenset(
    {"view", "view_as", "reshape", "reshape_as", "_unsafe_view", "flatten", "unflatten"}
    | {"squeeze", "unsqueeze", "expand", "expand_as", "getitem"}
)
PARTIAL_VIEWS = RESHAPES | {"select", "slice", "narrow", "transpose", "permute", "movedim", "detach"}
CLAMPS = frozenset({"clamp", "clamp_", "clip", "clip_"})
DROPOUTS = frozenset({"dropout", "dropout_"})
NEUTRAL = {"add": 0, "add_": 0, "sub": 0, "sub_": 0, "mul": 1, "mul_": 1, "div": 1, "div_": 1}
ADDS = frozenset(
    name + suffix
    for name in ("add", "sub", "subtract", "addcmul", "addcdiv", "addmm", "baddbmm")
    for suffix in ("", "_")
)
WATCHED = CASTS | PARTIAL_VIEWS | CLAMPS | DROPOUTS | ADDS | set(NEUTRAL)

_NOT_IN_PLACE = ("requires_grad_", "and_", "or_", "not_", "is_")
# A clamp this wide only guards against fp16 overflow.
_OVERFLOW_BOUND = 1e4


def mutates(name: str) -> bool:
    """Whether the op changes the values of its first argument."""
    return name == "setitem" or (name.endswith("_") and name not in _NOT_IN_PLACE)


def may_be_view(name: str, args: Sequence[Any]) -> bool:
    """Whether the result may share its first argument's memory. Indexing by an array copies."""
    if name != "getitem":
        return name in PARTIAL_VIEWS
    arrays = [part for part in _parts(args[1]) if isinstance(part, (Tensor, list, tuple))]
    return all([isinstance(array, Tensor) and array.dim() == 0 for array in arrays])


def _parts(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def operands(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """The positional arguments, followed by the two operands that may be passed by keyword."""
    return (*args, *[kwargs[key] for key in ("input", "other") if key in kwargs])


def carried(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int | None:
    """The position of the operand whose tokens the result repeats, up to dtype and token shape."""
    args = operands(args, kwargs)
    if name in NEUTRAL and len(args) == 2:
        if _is_number(args[1], NEUTRAL[name]):
            return 0
        return 1 if name in ("add", "mul") and _is_number(args[0], NEUTRAL[name]) and not kwargs else None
    if name in CASTS:
        return 0 if not isinstance(result, Tensor) or result.is_floating_point() else None
    if name in RESHAPES:
        return 0 if _keeps_tokens(name, args, result) else None
    if name in DROPOUTS:
        return 0 if _is_number(args[1] if len(args) > 1 else kwargs.get("p"), 0) else None
    if name in CLAMPS:
        bounds = (*args[1:], kwargs.get("min"), kwargs.get("max"))
        return 0 if all([_guards_overflow(bound, args[0]) for bound in bounds]) else None
    return None


def skip_positions(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int]:
    """The operands that this op could be adding something of the same width to, at unit weight."""
    args = operands(args, kwargs)
    if name not in ADDS or len(args) < 2 or not _is_number(kwargs.get("beta", 1), 1):
        return []
    first, second = args[:2]
    if not isinstance(first, (Tensor, Node)) or not isinstance(second, (Tensor, Node)):
        return []
    positions = [0, 1] if _is_plain_add(name, kwargs) else [0]
    if len(args) > 2 or not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return positions
    if first.dim() == 0 or second.dim() == 0 or first.shape[-1] != second.shape[-1]:
        return []
    return [position for position in positions if _covers(args[position], args[1 - position])]


def update_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], position: int) -> Any:
    """What the add puts on the operand at `position`. Works on tensors and on FX proxies."""
    args = operands(args, kwargs)
    if _is_plain_add(name, kwargs):
        return args[1 - position]
    function: Callable[..., Any] = getattr(torch, name.removesuffix("_"))
    options = {key: value for key, value in kwargs.items() if key not in ("input", "other", "out")}
    return function(torch.zeros_like(args[0]), *args[1:], **options)


def _is_plain_add(name: str, kwargs: Mapping[str, Any]) -> bool:
    return name in ("add", "add_") and _is_number(kwargs.get("alpha", 1), 1)


def _is_number(value: Any, number: int) -> bool:
    return isinstance(value, (int, float)) and value == number


def _covers(stream: Tensor, update: Tensor) -> bool:
    return stream.is_floating_point() and stream.dim() >= update.dim() and stream.numel() >= update.numel()


def _keeps_tokens(name: str, args: Sequence[Any], result: Any) -> bool:
    source = args[0]
    if not isinstance(source, Tensor) or not isinstance(result, Tensor) or source.dtype != result.dtype:
        return False
    if name == "getitem" and any([isinstance(part, (Tensor, Node, list, tuple)) for part in _parts(args[1])]):
        return False
    return source.shape[-1:] == result.shape[-1:] and bool(source.numel() == result.numel())


def _guards_overflow(bound: Any, stream: Any) -> bool:
    if isinstance(bound, Tensor):
        return bound.dim() == 0 and isinstance(stream, Tensor) and stream.dtype == torch.float16
    return bound is None or (isinstance(bound, (int, float)) and abs(bound) >= _OVERFLOW_BOUND)
