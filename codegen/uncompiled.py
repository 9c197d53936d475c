"""A read outside `torch.compile`, on the Triton read kernel: one launch, and no stack of the sources."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnres_fx.codegen import kernels, read_plan
from attnres_fx.codegen.definition import definition
from attnres_fx.codegen.launch import KERNEL_DTYPES, Launch, Runner, runs_triton
from attnres_fx.codegen.precision import wide_dtype
from attnres_fx.codegen.read_plan import MOST_NEAR, ReadSpec
from attnres_fx.internals.autograd import is_transformed, needs_plain_backward
from attnres_fx.internals.eager import has_dispatch_modes, holds_own_values, is_forced_eager, is_watched
from attnres_fx.internals.observe import unseen_by_dispatch_modes

MOST_LOOPED = 128  # sources


def has_kernel(sources: Sequence[Tensor], query: Tensor, gain: Tensor | None) -> bool:
    """Tracers, `torch.func` and tensor subclasses must see the read's definition."""
    device = query.device
    if not runs_triton(device) or is_transformed():
        return False
    if len(sources) > MOST_NEAR and not _can_loop(sources, query, gain):
        return False
    shape = sources[0].shape
    for tensors, size in ((sources, shape), ((query,) if gain is None else (query, gain), shape[-1:])):
        for tensor in tensors:
            alike = holds_own_values(tensor) and tensor.shape == size and tensor.device == device
            if not alike or tensor.dtype not in KERNEL_DTYPES:
                return False
    # `apply` runs the model once in that stance, and should not wait for a compiler.
    return 0 not in shape and (torch.is_grad_enabled() or not is_forced_eager()) and _launches_on(device)


def _can_loop(sources: Sequence[Tensor], query: Tensor, gain: Tensor | None) -> bool:
    """Only the forward kernel loops, and only over one dtype. Unrolled, so many sources would spill."""
    alike = len({source.dtype for source in sources}) == 1
    return alike and len(sources) <= MOST_LOOPED and not needs_plain_backward([query, gain, *sources])


@functools.cache
def _launches_on(device: torch.device) -> bool:
    """Triton needs a C compiler at run time, and an uncompiled model must work without one."""
    try:
        with unseen_by_dispatch_modes():  # a selective checkpoint would record the trial
            row = torch.ones(16, dtype=torch.float32, device=device)
            _forward([row], row, None, ReadSpec(1.0, 1.0, raw=row.dtype), keep_stats=False)
    except Exception as error:
        warnings.warn(
            f"Triton cannot launch on {device}, so uncompiled reads use slower PyTorch ops: {error}",
            stacklevel=1,
        )
        return False
    return True


def _arguments(
    sources: Sequence[Tensor], query: Tensor, gain: Tensor | None, spec: ReadSpec, keep_stats: bool
) -> tuple[Any, ...]:
    return sources, [], None, None, query, gain, None, None, keep_stats, *spec


@functools.lru_cache(4096)
def _planned(
    width: int, dtypes: tuple[torch.dtype, ...], gained: bool, spec: ReadSpec, keep_stats: bool
) -> Launch:
    """The launch for one token. Planning takes longer than launching, and it serves any count of tokens."""
    launches: list[Launch] = []
    run = Runner(torch.device("meta"), launches.append)
    rows = [run.empty([width], dtype) for dtype in dtypes]
    read_plan.read_forward(run, *_arguments(rows, rows[0], rows[0] if gained else None, spec, keep_stats))
    return launches[0]


def _forward(
    sources: Sequence[Tensor], query: Tensor, gain: Tensor | None, spec: ReadSpec, keep_stats: bool
) -> tuple[Tensor, Tensor | None]:
    if has_dispatch_modes() or is_watched(()):
        _, read, _, stats = kernels.read_forward(*_arguments(sources, query, gain, spec, keep_stats))
        return read, stats
    inputs = [tensor.contiguous() for tensor in (*sources, query, gain) if tensor is not None]
    width, dtypes = query.shape[0], tuple([source.dtype for source in sources])
    launch = _planned(width, dtypes, gain is not None, spec, keep_stats)
    read = torch.empty_like(inputs[0], dtype=spec.raw, memory_format=torch.contiguous_format)
    tokens, stats = read.numel() // width, None
    if keep_stats:
        stats = read.new_empty(tokens, launch.arguments["stats"].shape[1], dtype=torch.float32)
    launch.run(read.device, tokens, (*inputs, read, *([stats] if keep_stats else []), spec.scale))
    return read, stats


class _KernelRead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: ReadSpec, *tensors: Any) -> Tensor:
        query, gain, *sources = tensors
        read, stats = _forward(sources, query, gain, spec, keep_stats=True)
        ctx.save_for_backward(stats, *tensors)
        ctx.spec = spec
        return read

    @staticmethod
    def backward(ctx: Any, d_read: Tensor) -> tuple[Tensor | None, ...]:
        stats, query, gain, *sources = ctx.saved_tensors
        if torch.is_grad_enabled() or is_transformed() or not holds_own_values(d_read):
            return None, *_differentiate(ctx, [query, gain, *sources], d_read)
        nothing_later = [None] * len(sources)
        d_sources, _, _, _, d_query, d_gain, _, _ = kernels.read_backward(
            sources, None, None, query, gain, None, None, stats, d_read, [], nothing_later, None, *ctx.spec
        )
        return None, d_query, d_gain, *d_sources


def _differentiate(ctx: Any, tensors: list[Any], d_read: Tensor) -> list[Tensor | None]:
    """The gradients by the definition, through which second derivatives and batching can see."""
    needed, again = ctx.needs_input_grad[1:], torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, because a source is computed from earlier ones and only its direct part is wanted.
        aliases: list[Any] = [tensor if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        read = definition(aliases[2:], aliases[0], aliases[1], ctx.spec.eps, ctx.spec.scale)
    inputs: list[Any] = [alias for alias, need in zip(aliases, needed, strict=True) if need]
    gradients = iter(torch.autograd.grad(read, inputs, d_read, create_graph=again))
    return [next(gradients) if need else None for need in needed]


def kernel_read(
    sources: Sequence[Tensor], query: Tensor, gain: Tensor | None, eps: float, scale: float
) -> Tensor:
    """What `definition` gives, where `has_kernel`."""
    spec = ReadSpec(float(eps), float(scale), raw=wide_dtype(sources, sources[0].dtype))
    if needs_plain_backward([query, gain, *sources]):
        return _KernelRead.apply(spec, query, gain, *sources)
    return _forward(sources, query, gain, spec, keep_stats=False)[0]
