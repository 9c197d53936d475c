"""The read: one op that is right in eager and stays one node in Dynamo and export graphs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnres_fx.codegen.precision import cast, direction_of, wide_dtype, without_autocast
from attnres_fx.codegen.uncompiled import has_kernel, kernel_read
from attnres_fx.errors import LimitError, OptionError
from attnres_fx.internals.autograd import needs_plain_backward
from attnres_fx.internals.eager import never_compile_alone

MAX_WIDTH = 32_768
MAX_SOURCES = 512

_LIBRARY = torch.library.Library("attnres", "FRAGMENT")
_LIBRARY.define("read(Tensor[] sources, Tensor query, Tensor? gain, float eps, float scale) -> Tensor")


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A batched matmul in which one side is a single row or column. A GPU's matmul might round to TF32."""
    if left.is_cpu and not torch.compiler.is_compiling():
        return torch.bmm(left, right)
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)


def _stack(sources: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """[tokens, sources, d]"""
    return cast(torch.stack(list(sources), -2), dtype).reshape(-1, len(sources), sources[0].shape[-1])


def _weigh(values: Tensor, direction: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The softmax over the sources in `values`, with the scores and the rstd behind it."""
    length = torch.linalg.vector_norm(values, dim=-1)
    rstd = torch.addcmul(torch.full_like(length, eps), length, length, value=1 / values.shape[-1]).rsqrt()
    scores = (values @ direction) * rstd
    return scores.softmax(-1), scores, rstd


def depth_weights(sources: Sequence[Tensor], query: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """The softmax over sources, shaped [..., len(sources)], in at least fp32."""
    with without_autocast(query):
        wide = wide_dtype(sources)
        weights = _weigh(_stack(sources, wide), direction_of(query, gain, wide), eps)[0]
    return weights.view(*sources[0].shape[:-1], len(sources))


def _mix(sources: Sequence[Tensor], direction: Tensor, eps: float, scale: float) -> tuple[Tensor, ...]:
    """The read, [tokens, 1, d], then what `_weigh` gives."""
    values = _stack(sources, direction.dtype)
    weighing = _weigh(values, direction, eps)
    weights = weighing[0] if scale == 1 else weighing[0] * scale
    return _product(weights.unsqueeze(1), values), *weighing


class _LeanRead(torch.autograd.Function):
    """Saves the sources themselves for the backward pass, and neither their stack nor an fp32 copy."""

    @staticmethod
    def forward(ctx: Any, eps: float, scale: float, direction: Tensor, *sources: Tensor) -> Tensor:
        mixed, *weighing = _mix(sources, direction, eps, scale)
        ctx.save_for_backward(*weighing, direction, *sources)
        ctx.eps, ctx.scale = eps, scale
        return mixed

    @staticmethod
    def backward(ctx: Any, d_mixed: Tensor) -> tuple[Tensor | None, ...]:
        weights, scores, rstd, direction, *sources = ctx.saved_tensors
        with without_autocast(direction):
            values, (*tokens, width) = _stack(sources, direction.dtype), sources[0].shape
            if torch.is_grad_enabled():  # a second derivative must see through them
                weights, scores, rstd = _weigh(values, direction, ctx.eps)
            shares = weights if ctx.scale == 1 else weights * ctx.scale
            pulls = shares * _product(values, d_mixed.mT).squeeze(-1)
            d_dots = torch.addcmul(pulls, weights, pulls.sum(-1, keepdim=True), value=-1) * rstd
            d_values = shares.unsqueeze(-1) * d_mixed
            d_values.addcmul_(d_dots.unsqueeze(-1), direction)
            d_values.addcmul_((d_dots * scores * rstd).unsqueeze(-1), values, value=-1 / width)
            d_direction = values.flatten(0, 1).T @ d_dots.reshape(-1)
        return None, None, d_direction, *d_values.view(*tokens, len(sources), width).unbind(-2)


def _definition(
    sources: Sequence[Tensor], query: Tensor, gain: Tensor | None, eps: float, scale: float
) -> Tensor:
    dtype = wide_dtype(sources, sources[0].dtype)
    with without_autocast(query):
        direction = direction_of(query, gain, torch.promote_types(dtype, torch.float32))
        if needs_plain_backward([direction, *sources]):
            mixed = _LeanRead.apply(eps, scale, direction, *sources)
        else:
            mixed = _mix(sources, direction, eps, scale)[0]
    return cast(mixed.view(sources[0].shape), dtype)


def _read(sources: Sequence[Tensor], query: Tensor, gain: Tensor | None, eps: float, scale: float) -> Tensor:
    if has_kernel(sources, query, gain):
        return kernel_read(_definition, sources, query, gain, eps, scale)
    return _definition(sources, query, gain, eps, scale)


never_compile_alone(_read)
_LIBRARY.impl("read", _read, "CompositeImplicitAutograd")
_LIBRARY.impl("read", _definition, "FuncTorchBatchedDecomposition")
READ = torch.ops.attnres.read.default


def check_limits(width: int, sources: int) -> None:
    if width > MAX_WIDTH:
        raise LimitError(f"The stream is {width} wide and the limit is {MAX_WIDTH}. Use a narrower model.")
    if sources > MAX_SOURCES:
        raise LimitError(f"A read has {sources} sources and the limit is {MAX_SOURCES}. Use larger blocks.")


def scaled_read(
    sources: Sequence[Tensor], query: Tensor, gain: Tensor | None, eps: float, scale: float
) -> Tensor:
    """`scale` times the read. Rewritten models call this."""
    return READ(list(sources), query, gain, eps, scale)


def read(
    sources: Sequence[Tensor], query: Tensor, gain: Tensor | None = None, *, eps: float = 1e-6
) -> Tensor:
    """Mix `sources`, each [..., d], by a softmax of `query` against their RMS-normalised values."""
    sources = list(sources)
    if not sources:
        raise OptionError("read got no sources. Pass at least the embedding.")
    shape = sources[0].shape
    if any(source.shape != shape or not source.is_floating_point() for source in sources) or not shape:
        found = [(tuple(source.shape), source.dtype) for source in sources]
        raise OptionError(f"read got sources {found}. Pass floating-point tensors of one shape [..., d].")
    for name, vector in (("query", query), ("gain", gain)):
        if vector is not None and vector.shape != shape[-1:]:
            raise OptionError(f"read got a {name} of shape {tuple(vector.shape)}. Pass shape ({shape[-1]},).")
    if not eps >= 0:
        raise OptionError(f"read got eps={eps}. Pass a small positive number, such as 1e-6.")
    check_limits(shape[-1], len(sources))
    return scaled_read(sources, query, gain, eps, 1.0)
