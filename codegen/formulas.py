"""The read and far kernels as PyTorch formulas, from which Inductor generates the CPU's loops.

Each tensor with tokens is [tiles, tokens in a tile, columns].
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnres_fx.codegen.precision import direction_of, wide_dtype
from attnres_fx.codegen.read_plan import ReadSpec

Vectors = tuple[
    Tensor, Tensor | None, Tensor | None, Tensor | None
]  # query, gain, the norm's weight and bias


def _total(terms: Iterable[Tensor | None]) -> Tensor:
    return functools.reduce(operator.add, (term for term in terms if term is not None))


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _rstd(value: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(_dot(value, value) / value.shape[-1] + eps)


def _mix(values: list[Tensor], logits: list[Tensor], lse: Tensor) -> tuple[Tensor, list[Tensor]]:
    shares = [(logit - lse).exp() for logit in logits]
    return _total(map(torch.mul, shares, values)), shares


def _with_far(near: Sequence[Tensor], far: Tensor | None) -> list[Tensor]:
    """The far mix is one more source, whose score is its log-sum-exp."""
    return [*near] if far is None else [*near, far]


def read_forward(
    sources: Sequence[Tensor],
    addends: Sequence[Tensor],
    far: Tensor | None,
    far_lse: Tensor | None,
    vectors: Vectors,
    *,
    spec: ReadSpec,
    keep_stats: bool,
) -> tuple[Tensor | None, ...]:
    (query, gain, weight, bias), wide = vectors, wide_dtype([*sources, *addends, far])
    summed = _total(addend.to(wide) for addend in addends).to(spec.summed).clone() if addends else None
    values = [source.to(wide) for source in (*sources, summed) if source is not None]
    direction = direction_of(query, gain, wide)
    rstds = [_rstd(value, spec.eps) for value in values]
    scores = [_dot(value, direction) * rstd for value, rstd in zip(values, rstds, strict=True)]
    logits = _with_far(scores, far_lse)
    top = functools.reduce(torch.maximum, logits)
    lse = top + _total((logit - top).exp() for logit in logits).log()
    mixed = spec.scale * _mix(_with_far(values, far), logits, lse)[0]

    normed, norm_rstd, mean = None, lse, lse
    if spec.normed:
        mean = mixed.mean(-1, keepdim=True) if spec.centered else torch.zeros_like(lse)
        norm_rstd = _rstd(mixed - mean, spec.norm_eps)
        normed = (mixed - mean) * norm_rstd
        normed = normed if weight is None else normed * (weight.to(wide) + spec.weight_offset)
        normed = (normed if bias is None else normed + bias).to(spec.normed)
    columns = [lse, norm_rstd, mean, *(column for pair in zip(rstds, scores, strict=True) for column in pair)]
    raw = mixed.to(spec.raw) if spec.raw else None
    return summed, raw, normed, torch.cat(columns, -1) if keep_stats else None


def read_backward(
    sources: Sequence[Tensor],
    far: Tensor | None,
    far_lse: Tensor | None,
    stats: Tensor,
    d_raw: Tensor | None,
    d_normed: Sequence[Tensor],
    d_later: Sequence[Tensor | None],
    vectors: Vectors,
    *,
    spec: ReadSpec,
    narrow: torch.dtype | None,
) -> tuple[Any, ...]:
    """No sum along a row waits for another, so one pass makes them all and a second makes the gradients.

    The parameters' gradients come as one row for each tile: summing whole columns would miss the cache.
    """
    (query, gain, weight, bias), wide, width = vectors, stats.dtype, sources[0].shape[-1]
    lse, norm_rstd, mean, *columns = stats.split(1, -1)
    rstds, scores = columns[::2], columns[1::2]
    values = [source.to(wide) for source in sources]
    mixed, shares = _mix(_with_far(values, far), _with_far(scores, far_lse), lse)

    # The read's gradient, as rows that each have a factor for the token.
    terms: list[tuple[Tensor, Tensor | float]] = [] if d_raw is None else [(d_raw.to(wide), 1.0)]
    d_weight, d_bias = None, None
    if d_normed:
        unit, d_out = (spec.scale * mixed - mean) * norm_rstd, _total(d.to(wide) for d in d_normed)
        d_bias = None if bias is None else d_out.sum(1)
        if weight is not None:
            d_weight = (d_out * unit).sum(1)
            d_out = d_out * (weight.to(wide) + spec.weight_offset)
        terms += [(d_out, norm_rstd), (unit, _dot(d_out, unit) * norm_rstd / -width)]
        if spec.centered:
            terms.append((torch.ones_like(d_out), -d_out.mean(-1, keepdim=True) * norm_rstd))
    d_mixed = spec.scale * _total(row * factor for row, factor in terms)

    direction = direction_of(query, gain, wide)
    d_values, d_scores, d_directions = [], [], []
    for value, share, rstd, score, later in zip(values, shares, rstds, scores, d_later, strict=False):
        d_scores.append(
            spec.scale * share * _total(_dot(row, value - mixed) * factor for row, factor in terms)
        )
        d_dot = d_scores[-1] * rstd
        d_directions.append(d_dot * value)
        d_values.append(
            _total([share * d_mixed + d_dot * direction - d_dot * score * rstd / width * value, later])
        )
    d_direction = _total(d_directions).sum(1)
    return (
        [d_value.to(source.dtype) for d_value, source in zip(d_values, sources, strict=True)],
        narrow and d_values[-1].to(narrow, copy=True),
        None if far is None else (shares[-1] * d_mixed).to(far.dtype),
        None if far is None else -_total(d_scores),
        d_direction if gain is None else d_direction * gain,
        None if gain is None else d_direction * query,
        d_weight,
        d_bias,
    )


def mix_forward(sources: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
    reads = weights.split(len(sources), -1)
    return [_total(map(torch.mul, read.split(1, -1), sources)).to(sources[0].dtype) for read in reads]


def mix_backward(
    sources: Sequence[Tensor], weights: Tensor, d_fars: Sequence[Tensor], d_later: Sequence[Tensor | None]
) -> tuple[list[Tensor], Tensor]:
    columns = weights.split(1, -1)
    d_sources = [
        _total([*map(torch.mul, columns[index :: len(sources)], d_fars), later]).to(sources[0].dtype)
        for index, later in enumerate(d_later)
    ]
    pairs = [_dot(d_far.to(weights.dtype), source) for d_far in d_fars for source in sources]
    return d_sources, torch.cat(pairs, -1)
