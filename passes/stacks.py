"""Takes a stacked tensor apart into the tensors that it was made from."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.fx import Node

from attnres_fx.internals.symbols import always_equal, hint, is_stock
from attnres_fx.passes.algebra import Inexpressible, require
from attnres_fx.passes.effects import Writes
from attnres_fx.passes.evaluate import CASTS, FLOATS, dim_argument
from attnres_fx.passes.graph import argument, op_name, tensor_of

_CATS = ("cat", "concat", "concatenate")


@dataclass(frozen=True)
class Slice:
    """One entry of a stack: `node`, or else `node.select(*select)`, as it stood at `copied_at`."""

    node: Node
    copied_at: Node
    select: tuple[int, int] | None = None
    through: tuple[Node, ...] = ()  # the views, casts and joins between it and the stack


def float_tensor(node: object) -> Tensor:
    tensor = tensor_of(node)
    if tensor is None or tensor.dtype not in FLOATS:
        raise Inexpressible
    return tensor


def static_size(size: Any) -> int:
    value = int(hint(size) or 0)
    require(always_equal(size, value))
    return value


def _same_shape(left: Any, right: Any) -> bool:
    return len(left) == len(right) and all(map(always_equal, left, right))


def stacked_dim(node: Node) -> int | None:
    """The dimension along which `node` joins tensors, if it does."""
    tensor = tensor_of(node)
    if op_name(node) not in ("stack", *_CATS) or not is_stock(node.target) or tensor is None:
        return None
    dim, parts = dim_argument(node, 1, 0), argument(node, 0, "tensors")
    plain = isinstance(parts, list | tuple) and node.kwargs.get("out") is None
    return dim % tensor.ndim if plain and type(dim) is int and tensor.ndim > 1 else None


def unstack(node: Node, dim: int, writes: Writes) -> list[Slice]:
    """The entries of a stack or cat, also through the earlier cats that it extends."""
    slices = []
    # Each part with the join that copied it. A stack that grows by one cat a write is too deep to recurse on.
    pending = [(part, node) for part in reversed(argument(node, 0, "tensors"))]
    joins: list[Node] = []
    while pending:
        part, join = pending.pop()
        tensor = float_tensor(part)
        if op_name(join) == "stack":
            slices.append(_uncast(Slice(part, join), writes))
        elif always_equal(tensor.numel(), 0):
            continue
        elif stacked_dim(part) == dim and not writes.changes_after(part, part):
            joins.append(part)
            pending += [(inner, part) for inner in reversed(argument(part, 0, "tensors"))]
        elif (inner := _unsqueezed(part, dim)) is not None:
            slices.append(_uncast(Slice(inner, join, through=(part,)), writes))
        else:
            slices += [Slice(part, join, (dim, index)) for index in range(static_size(tensor.shape[dim]))]
    require(slices)
    return [replace(slices[0], through=(*slices[0].through, *joins)), *slices[1:]]


def _unsqueezed(node: Node, dim: int) -> Node | None:
    """The tensor to which `node` only adds dimension `dim`."""
    if op_name(node) not in ("unsqueeze", "getitem", "view") or not is_stock(node.target):
        return None
    inner, outer = argument(node, 0, "input"), float_tensor(node)
    index = node.args[1] if op_name(node) == "getitem" else ()
    basic = all(part is None or part is ... or isinstance(part, slice) for part in _as_tuple(index))
    if (tensor := tensor_of(inner)) is None or tensor.dtype != outer.dtype or not basic:
        return None
    return inner if _same_shape([*tensor.shape[:dim], 1, *tensor.shape[dim:]], outer.shape) else None


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _step_back(entry: Slice, names: Any, writes: Writes) -> Slice | None:
    """`entry` before its last operation, if that is one of `names` and neither side changes later."""
    node, inner = entry.node, argument(entry.node, 0, "input")
    if entry.select or op_name(node) not in names or not is_stock(node.target):
        return None
    before = tensor_of(inner)
    if before is None or before.dtype not in FLOATS or before.device != float_tensor(node).device:
        return None
    if writes.changes_after(node, node) or writes.changes_after(inner, node):
        return None
    return Slice(inner, entry.copied_at, through=(*entry.through, node))


def _uncast(entry: Slice, writes: Writes) -> Slice:
    """Without a cast to a wider dtype, which the read does itself."""
    inner = _step_back(entry, CASTS, writes)
    widens = inner and float_tensor(inner.node).dtype.itemsize < float_tensor(entry.node).dtype.itemsize
    return inner if inner and widens else entry


def unflattened(slices: list[Slice], writes: Writes) -> list[Slice] | None:
    """The entries before their token dimensions were merged, if all had one shape then."""
    found = []
    for entry in slices:
        if (inner := _step_back(entry, ("view", "reshape", "flatten"), writes)) is None:
            return None
        before, after = float_tensor(inner.node), float_tensor(entry.node)
        found.append(inner)
        if before.dtype != after.dtype or not _same_shape(before.shape, float_tensor(found[0].node).shape):
            return None
    return found
