"""Inductor's intermediate representation, as far as the lowerings need it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import config, ir, lowering
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils._sympy.functions import FloorDiv

_ANALYSIS = next(
    name
    for name in ("identify_accessed_tensors", "identify_mutated_tensors")
    if hasattr(triton_kernel_wrap, name)
)
_analyse = getattr(triton_kernel_wrap, _ANALYSIS)
_analyses: dict[Any, Any] = {}


def register(op: Any, function: Callable[..., Any]) -> None:
    lowering.register_lowering(op, type_promotion_kind=None)(function)


def device_of(arguments: Any) -> torch.device:
    return next(
        leaf for leaf in tree_leaves(arguments) if isinstance(leaf, ir.TensorBox)
    ).get_device_or_error()


def call(op: Any, arguments: Sequence[Any]) -> Any:
    """Leave `op` to the dispatcher."""
    return lowering.fallback_handler(op, add_to_fallback_set=False)(*arguments)


def inline(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Lower `function` in place of the current op, whose `arguments` it takes.

    What it clones is stored at once, and not computed again in each loop that uses it.
    """
    values, tree = tree_flatten(list(map_arg(V.graph.current_node.args, lambda node: node.meta["val"])))
    places = [index for index, value in enumerate(values) if isinstance(value, torch.Tensor)]

    def flat(*tensors: torch.Tensor) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return function(*tree_unflatten([given.get(*entry) for entry in enumerate(values)], tree))

    with V.fake_mode:
        # One tensor may be passed twice, and the tracer tells its inputs apart by identity.
        module = make_fx(flat, select_decomp_table())(*[values[place].detach() for place in places])
    buffers = tree_leaves(list(arguments))
    tree_map_only(ir.TensorBox, ir.TensorBox.realize, buffers)  # or each pass would compute them again
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
        node.meta["inductor_realize_to_strides"] = True
    known = len(V.graph.buffers)
    results = lowering.process_subgraph_nodes(module, [_without_offset(buffers[place]) for place in places])
    results = tree_map_only(ir.TensorBox, _stored, results)
    # Such a loop is vectorised over tokens, and would keep its neighbours from sharing their loop over them.
    V.graph.no_fuse_buffer_names.update(
        buffer.get_name() for buffer in V.graph.buffers[known:] if _is_token_scalar(buffer)
    )
    return results


def _without_offset(buffer: ir.TensorBox) -> ir.TensorBox:
    """Copy a row out of its matrix. With its offset in the code, like loops would each be compiled."""
    is_row = isinstance(buffer.data, ir.BaseView) and len(buffer.get_size()) == 1
    return call(torch.ops.aten.clone.default, [buffer]) if is_row else buffer


def _is_token_scalar(buffer: ir.Buffer) -> bool:
    return isinstance(getattr(buffer, "data", None), ir.Pointwise) and buffer.get_size()[-1] == 1


def _stored(result: ir.TensorBox) -> ir.TensorBox:
    result.realize()
    result.origins.clear()  # or the kernels that read it would be named after this op too
    return result


def _contiguous(buffer: ir.TensorBox) -> ir.TensorBox:
    dense = ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(buffer))
    return dense if isinstance(dense, ir.TensorBox) else ir.TensorBox(dense)


def contiguous(arguments: Any) -> Any:
    return tree_map_only(ir.TensorBox, _contiguous, arguments)


def aligned(buffer: ir.TensorBox) -> ir.TensorBox:
    return _contiguous(ir.ExternKernel.copy_input(buffer)) if ir.is_unaligned(buffer) else buffer


def empty(shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> ir.TensorBox:
    return lowering.empty_strided(list(map(sympy.sympify, shape)), None, dtype=dtype, device=device)


def ceil_div(size: Any, divisor: int) -> Any:
    return FloorDiv(sympy.sympify(size) + divisor - 1, divisor)


def is_training() -> bool:
    return not V.graph.is_inference


def is_autotuning() -> bool:
    return config.max_autotune or config.max_autotune_pointwise


@functools.cache
def _kernel_with(kernel: Any, warps: tuple[int, ...], stages: int) -> Any:
    import triton

    configs = [triton.Config({}, num_warps=count, num_stages=stages) for count in warps]
    return triton.autotune(configs, key=[])(kernel)


def _analyse_once(kernel: Any, *arguments: Any) -> Any:
    """Inductor would compile the kernel at every launch to learn which arguments it writes."""
    if kernel.fn not in _analyses:
        _analyses[kernel.fn] = _analyse(kernel, *arguments)
    return _analyses[kernel.fn]


def launch(
    kernel: Any, programs: Any, arguments: Mapping[str, Any], warps: tuple[int, ...], stages: int
) -> None:
    """Emit one launch. Given several warp counts, Inductor times them and keeps the fastest."""
    table = triton_kernel_wrap.kernel_side_table
    with mock.patch.object(triton_kernel_wrap, _ANALYSIS, _analyse_once):
        lowering.lowerings[triton_kernel_wrap.triton_kernel_wrapper_mutation](
            kernel_idx=table.add_kernel(_kernel_with(kernel, warps, stages)),
            constant_args_idx=table.add_constant_args({}),
            grid=[(programs, 1, 1)],
            tma_descriptor_metadata={},
            kwargs=dict(arguments),
        )
