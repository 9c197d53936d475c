"""Fuses each read with the add before it and the norm after it."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from attnres_fx.codegen.launch import KERNEL_DTYPES, runs_triton
from attnres_fx.codegen.steps import fused_read
from attnres_fx.internals.inductor import is_plain_fake, recompute_in, region_of
from attnres_fx.internals.symbols import always_equal
from attnres_fx.ops import READ, check_limits
from attnres_fx.passes.graph import argument, tensor_of
from attnres_fx.passes.motion import CASTS, RESHAPES, Motion, hoist, lift_placeholders, stock_name
from attnres_fx.passes.norms import Norm, match_norm

SUMMED, RAW, NORMED = range(3)  # places in the result of `fused_read`
MOST_COPIES = 3  # of the norm's output: query, key and value

_MATMULS = {"linear", "matmul", "mm", "addmm", "bmm"}


def reads_in(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target in (READ, READ.overloadpacket)]


def value_of(node: Any) -> torch.Tensor:
    tensor = tensor_of(node)
    assert tensor is not None
    return tensor


def item(step: Node, index: int, like: Node | None = None) -> Node:
    """`step[index]`, which stands for the same value as `like`."""
    with step.graph.inserting_after(step):
        node = step.graph.call_function(operator.getitem, (step, index))
    if (value := tensor_of(like)) is not None:
        node.meta["example_value"] = value
    recompute_in(node, region_of(step))
    return node


def fuse(graph: Graph) -> None:
    """Replace reads by `fused_read` steps."""
    lift_placeholders(graph)
    motion = Motion(graph)
    reads = reads_in(graph)
    sources = {source for read in reads for source in argument(read, 0, "sources")}
    for read in filter(_is_fusable, reads):
        _fuse_read(read, motion, sources)


def _is_fusable(read: Node) -> bool:
    """An empty stream, a tensor subclass or another device is left to the read's own definition."""
    vectors = list(filter(None, (argument(read, 1, "query"), argument(read, 2, "gain"))))
    if not all(is_plain_fake(tensor_of(node)) for node in (read, *argument(read, 0, "sources"), *vectors)):
        return False
    stream = value_of(read)
    return _has_kernels(stream) and all(value_of(vector).shape == stream.shape[-1:] for vector in vectors)


def _has_kernels(stream: torch.Tensor) -> bool:
    if always_equal(stream.numel(), 0):
        return False
    if stream.device.type in ("cpu", "meta"):
        return stream.dtype in (*KERNEL_DTYPES, torch.float64)
    return stream.dtype in KERNEL_DTYPES and runs_triton(stream.device)


def _number(value: Any) -> float:
    """Specialises the graph on a symbolic number."""
    return float(value.meta["example_value"] if isinstance(value, Node) else value)


def _fuse_read(read: Node, motion: Motion, all_sources: set[Node]) -> None:
    graph, sources = read.graph, list(argument(read, 0, "sources"))
    check_limits(int(value_of(read).shape[-1]), len(sources))
    spec: dict[str, Any] = dict(
        eps=_number(argument(read, 3, "eps")), scale=_number(argument(read, 4, "scale"))
    )

    reshapes, norm = _norm_after(read, motion)
    region = region_of(norm.output if norm else read)
    weight, bias = (norm.weight, norm.bias) if norm else (None, None)
    hoist(weight, read)
    hoist(bias, read)
    consumers = _matmuls_after(norm.output, motion) if norm else []
    if norm:
        spec |= dict(centered=norm.centered, norm_eps=norm.eps, weight_offset=norm.weight_offset)
        spec["normed"] = _dtype_consumed(norm.output, consumers)

    newest = max(sources)
    # A sum that a checkpoint region saves is all that the next region needs; its addends would be twice that.
    addends = _addends(newest, read, motion, all_sources) if region_of(newest) == region else []
    if addends and sources.count(newest) == 1:
        sources.remove(newest)
        spec["summed"] = value_of(newest).dtype
    else:
        addends = []

    copies = min(len(consumers), MOST_COPIES) if consumers and not reshapes else int(norm is not None)
    vectors = (argument(read, 1, "query"), argument(read, 2, "gain"), weight, bias)
    with graph.inserting_before(read):
        step = graph.call_function(fused_read, (sources, addends, None, None, *vectors))
    step.meta |= {key: value for key, value in read.meta.items() if key in ("stack_trace", "nn_module_stack")}
    step.meta["stream"] = value_of(read)
    recompute_in(step, region)

    if addends:
        summed = item(step, SUMMED, like=newest)
        all_sources.add(summed)
        newest.replace_all_uses_with(summed)
    if norm:
        _replace_norm(step, norm, reshapes, consumers, copies)
    if read.users:
        spec["raw"] = value_of(read).dtype
        read.replace_all_uses_with(item(step, RAW, like=read))
    step.kwargs = dict(copies=copies, **spec)
    graph.erase_node(read)
    if addends:
        _erase_unused(newest)


def _erase_unused(node: Node) -> None:
    """Remove a sum, and the casts that only it used."""
    operands = node.all_input_nodes
    node.graph.erase_node(node)
    for operand in operands:
        if not operand.users and stock_name(operand) in CASTS:
            node.graph.erase_node(operand)


def _same_shape(left: Node, right: Node) -> bool:
    first, second = value_of(left).shape, value_of(right).shape
    return len(first) == len(second) and all(map(always_equal, first, second))


def _widened(node: Node) -> Node | None:
    """The half-precision value of which `node` is an fp32 copy."""
    if stock_name(node) not in CASTS or not node.args or not is_plain_fake(tensor_of(node.args[0])):
        return None
    before, after = value_of(node.args[0]), value_of(node)
    widens = before.dtype in KERNEL_DTYPES[1:] and after.dtype == torch.float32
    return node.all_input_nodes[0] if widens and before.device == after.device else None


def _addends(source: Node, read: Node, motion: Motion, all_sources: set[Node]) -> list[Node]:
    """What the read's kernel must sum to make `source` itself, if it can."""
    if stock_name(source) == "add" and len(source.args) == 2 and not source.kwargs:
        operands: list[Any] = list(source.args)
        if not all(
            is_plain_fake(tensor_of(operand)) and _same_shape(operand, source) for operand in operands
        ):
            return []
        addends = [node if node in all_sources else _widened(node) or node for node in operands]
    else:
        addends = list(filter(None, [_widened(source)]))
    movable = (
        min(source.users) is read
        and source not in read.args[1:]
        and value_of(source).is_contiguous()
        and motion.stretch(source) == motion.stretch(read)
        and motion.is_settled(source, source)
        and all(value_of(addend).is_floating_point() for addend in addends)
        and all(motion.is_settled(addend, _first_use(addend, source)) for addend in addends)
    )
    return addends if movable else []


def _first_use(addend: Node, source: Node) -> Node:
    """The sum, or the cast through which `addend` enters it."""
    return min((node for node in source.all_input_nodes if _widened(node) is addend), default=source)


def _copy_of(read: Node) -> Node | None:
    """`stream.copy_(read)`, which is what becomes of a model's `stream += update`."""
    user = read.next
    is_copy = stock_name(user) == "copy_" and user.args[1:] == (read,)
    return (
        user if is_copy and _same_shape(user, read) and value_of(user).dtype == value_of(read).dtype else None
    )


def _norm_after(read: Node, motion: Motion) -> tuple[list[Node], Norm | None]:
    """The norm of the read, and the reshapes of its token dimensions on the way there."""
    reshapes: list[Node] = []
    value = _copy_of(read) or read
    while (norm := match_norm(value)) is None:
        user = next(iter(value.users), None)
        if (
            user is None
            or len(value.users) > 1
            or stock_name(user) not in RESHAPES
            or user.args[0] is not value
        ):
            return [], None
        shape, dtype = value_of(user).shape, value_of(user).dtype
        if (
            not shape
            or not always_equal(shape[-1], value_of(read).shape[-1])
            or dtype != value_of(read).dtype
        ):
            return [], None
        reshapes.append(value := user)
    movable = (
        motion.stretch(norm.output) == motion.stretch(read)
        and all(motion.can_hoist(parameter, read) for parameter in (norm.weight, norm.bias))
        and (not reshapes or set(value.users) <= norm.nodes)
    )
    return (reshapes, norm) if movable else ([], None)


def _ends_in_matmuls(user: Node) -> list[Node] | None:
    """The matmuls that `user` is or, by reshapes alone, feeds; None if it feeds anything else."""
    if stock_name(user) in _MATMULS:
        return [user]
    if stock_name(user) not in RESHAPES:
        return None
    ends = [_ends_in_matmuls(after) for after in _tensor_users(user)]
    return None if None in ends else [matmul for end in ends for matmul in end or ()]


def _tensor_users(node: Node) -> list[Node]:
    return [user for user in node.users if stock_name(user) not in ("size", "dim", "numel", "sym_size")]


def _matmuls_after(normed: Node, motion: Motion) -> list[Node]:
    """The users of `normed`, if all of them only multiply it by a matrix."""
    users = _tensor_users(normed)
    return users if motion.is_settled(normed, normed) and all(map(_ends_in_matmuls, users)) else []


def _dtype_consumed(normed: Node, consumers: list[Node]) -> torch.dtype:
    """Under autocast each matmul would narrow its fp32 input, so the kernel may as well."""
    dtypes = {value_of(matmul).dtype for user in consumers for matmul in _ends_in_matmuls(user) or ()}
    dtype = value_of(normed).dtype
    return (
        dtypes.pop() if len(dtypes) == 1 and dtypes <= {*KERNEL_DTYPES} and dtype == torch.float32 else dtype
    )


def _replace_norm(step: Node, norm: Norm, reshapes: list[Node], consumers: list[Node], copies: int) -> None:
    normed = [item(step, NORMED + copy, like=norm.output) for copy in range(copies)]
    if reshapes:
        reshapes[0].update_arg(0, normed[0])
    for consumer, copy in zip(consumers[1:], normed[1:], strict=False):
        consumer.replace_input_with(norm.output, copy)
    norm.output.replace_all_uses_with(reshapes[-1] if reshapes else normed[0])
    for node in sorted(norm.nodes, reverse=True):
        step.graph.erase_node(node)
