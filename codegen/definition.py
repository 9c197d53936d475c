"""One read in PyTorch ops: right on any device, and under any tracer or transform."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnres_fx.codegen.precision import cast, direction_of, wide_dtype, without_autocast
from attnres_fx.internals.autograd import is_transformed, needs_plain_backward

LEAST_UNSTACKED = 40_000  # elements in a source


def _batches(sources: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The sources as [sources in a batch, ..., d]. One stack takes the fewest ops, but is a copy."""
    size = sources[0].numel()
    large = isinstance(size, int) and size >= LEAST_UNSTACKED
    if large and sources[0].is_cpu and not torch.compiler.is_compiling() and not is_transformed():
        return [cast(source, dtype).contiguous().unsqueeze(0) for source in sources]
    return [cast(torch.stack(tuple(sources)), dtype)]


def _joined(columns: list[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(columns)


def _weigh(batches: list[Tensor], direction: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The softmax over the sources, with the scores and the rstd behind it. Each is [sources, ..., 1]."""
    if len(batches) == 1 and direction.is_cpu:
        # A small stack. The model's own norms keep the code of these ops in the cache.
        (values,) = batches
        squares, dots = (values * values).mean(-1, True), (values * direction).sum(-1, True)
    else:
        lengths = _joined([torch.linalg.vector_norm(values, 2, -1, True) for values in batches])
        squares = lengths.square() / direction.shape[0]
        dots = _joined([values @ direction for values in batches]).unsqueeze(-1)
    rstd = squares.add_(eps).rsqrt_()
    scores = dots * rstd
    return scores.softmax(0), scores, rstd


def depth_weights(sources: Sequence[Tensor], query: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """The softmax over sources, shaped [..., len(sources)], in at least fp32."""
    with without_autocast(query):
        wide = wide_dtype(sources)
        weights = _weigh(_batches(sources, wide), direction_of(query, gain, wide), eps)[0]
    return weights.squeeze(-1).movedim(0, -1)


def _mix(sources: Sequence[Tensor], direction: Tensor, eps: float, scale: float) -> tuple[Tensor, ...]:
    """The read, then what `_weigh` gives."""
    batches = _batches(sources, direction.dtype)
    weighing = _weigh(batches, direction, eps)
    shares = weighing[0] if scale == 1 else weighing[0] * scale
    if len(batches) == 1:
        return (shares * batches[0]).sum(0), *weighing
    mixed = shares[0] * batches[0][0]
    for share, values in zip(shares[1:], batches[1:], strict=True):
        mixed.addcmul_(share, values[0])
    return mixed, *weighing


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
            batches, width = _batches(sources, direction.dtype), direction.shape[0]
            if torch.is_grad_enabled():  # a second derivative must see through them
                weights, scores, rstd = _weigh(batches, direction, ctx.eps)
            shares = weights if ctx.scale == 1 else weights * ctx.scale
            pulls = shares * _joined([(values * d_mixed).sum(-1, True) for values in batches])
            d_dots = torch.addcmul(pulls, weights, pulls.sum(0), value=-1) * rstd
            factors = (columns.chunk(len(batches)) for columns in (shares, d_dots, d_dots * scores * rstd))
            d_sources, d_directions = [], []
            for values, share, d_dot, shrink in zip(batches, *factors, strict=True):
                d_values = (share * d_mixed).addcmul_(d_dot, direction)
                d_sources += d_values.addcmul_(shrink, values, value=-1 / width).unbind()
                d_directions.append(values.flatten(0, -2).T @ d_dot.reshape(-1))
        return None, None, sum(d_directions[1:], d_directions[0]), *d_sources


def definition(
    sources: Sequence[Tensor], query: Tensor, gain: Tensor | None, eps: float, scale: float
) -> Tensor:
    """`scale` times the read."""
    dtype = wide_dtype(sources, sources[0].dtype)
    with without_autocast(query):
        direction = direction_of(query, gain, torch.promote_types(dtype, torch.float32))
        if needs_plain_backward([direction, *sources]):
            mixed = _LeanRead.apply(eps, scale, direction, *sources)
        else:
            mixed = _mix(sources, direction, eps, scale)[0]
    return cast(mixed, dtype).contiguous()
