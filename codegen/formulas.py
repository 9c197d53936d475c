"""The kernels in PyTorch, under the same signatures. Inductor compiles these where Triton does not run."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnres_fx.codegen.kernels import materialize
from attnres_fx.codegen.read_plan import ReadSpec
from attnres_fx.ops import direction_of, wide_dtype, without_autocast


def _total(terms: Iterable[Tensor | None]) -> Tensor:
    return functools.reduce(operator.add, (term for term in terms if term is not None))


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _over_tokens(rows: Tensor, like: Tensor) -> Tensor:
    return rows.reshape(-1, like.shape[0]).sum(0).to(like.dtype)


def _rstd(value: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(_dot(value, value) / value.shape[-1] + eps)


def _multiplier(weight: Tensor, spec: ReadSpec, dtype: torch.dtype) -> Tensor:
    # Inductor drops `weight + 0` but moves its checkpoint tag to the weight, which breaks the partitioner.
    return weight.to(dtype) + spec.weight_offset if spec.weight_offset else weight.to(dtype)


def _output(value: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return materialize(value.to(dtype or value.dtype))


def _mix(
    values: Sequence[Tensor],
    scores: Sequence[Tensor],
    lse: Tensor,
    far: Tensor | None,
    far_lse: Tensor | None,
) -> tuple[Tensor, list[Tensor]]:
    """The read and the shares in it: one for each value, then the far mix's."""
    if far is not None and far_lse is not None:
        values, scores = [*values, far], [*scores, far_lse.unsqueeze(-1)]
    shares = [materialize((score - lse).exp()) for score in scores]
    return _total(map(torch.mul, shares, values)), shares


def read_forward(
    sources: Sequence[Tensor],
    addends: Sequence[Tensor],
    far: Tensor | None,
    far_lse: Tensor | None,
    query: Tensor,
    gain: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    keep_stats: bool,
    *fields: Any,
) -> tuple[Tensor | None, ...]:
    spec, wide = ReadSpec(*fields), wide_dtype([*sources, *addends, far])
    summed = _output(_total(addend.to(wide) for addend in addends), spec.summed) if addends else None
    values = [source.to(wide) for source in (*sources, summed) if source is not None]
    direction = direction_of(query, gain, wide)
    rstds = [_rstd(value, spec.eps) for value in values]
    scores = [_dot(value, direction) * rstd for value, rstd in zip(values, rstds, strict=True)]
    logits = scores if far_lse is None else [*scores, far_lse.unsqueeze(-1)]
    top = functools.reduce(torch.maximum, logits)
    lse = materialize(top + _total((logit - top).exp() for logit in logits).log())
    mixed = spec.scale * _mix(values, scores, lse, far, far_lse)[0]

    normed, norm_rstd, mean = None, lse, lse
    if spec.normed:
        mean = mixed.mean(-1, keepdim=True) if spec.centered else torch.zeros_like(lse)
        norm_rstd = _rstd(mixed - mean, spec.norm_eps)
        normed = (mixed - mean) * norm_rstd
        normed = normed if weight is None else normed * _multiplier(weight, spec, wide)
        normed = _output(normed if bias is None else normed + bias, spec.normed)
    columns = [lse, norm_rstd, mean, *(column for pair in zip(rstds, scores, strict=True) for column in pair)]
    stats = _output(torch.cat(columns, -1)) if keep_stats else None
    return summed, _output(mixed, spec.raw) if spec.raw else None, normed, stats


def read_backward(
    sources: Sequence[Tensor],
    far: Tensor | None,
    far_lse: Tensor | None,
    query: Tensor,
    gain: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor,
    d_raw: Tensor | None,
    d_normed: Sequence[Tensor],
    d_later: Sequence[Tensor | None],
    narrow: torch.dtype | None,
    *fields: Any,
) -> tuple[Any, ...]:
    spec, wide, width = ReadSpec(*fields), stats.dtype, query.shape[0]
    lse, norm_rstd, mean, *columns = stats.split(1, -1)
    rstds, scores = columns[::2], columns[1::2]
    values = [source.to(wide) for source in sources]
    mixed, shares = _mix(values, scores, lse, far, far_lse)

    d_mixed, d_weight, d_bias = None, None, None
    if d_normed:
        unit, d_out = (spec.scale * mixed - mean) * norm_rstd, _total(d.to(wide) for d in d_normed)
        d_bias = None if bias is None else _over_tokens(d_out, bias)
        if weight is not None:
            d_weight = _over_tokens(d_out * unit, weight)
            d_out = d_out * _multiplier(weight, spec, wide)
        level = d_out.mean(-1, keepdim=True) if spec.centered else 0
        d_mixed = (d_out - level - unit * (_dot(d_out, unit) / width)) * norm_rstd
    d_mixed = spec.scale * _total([d_mixed, None if d_raw is None else d_raw.to(wide)])

    direction = direction_of(query, gain, wide)
    d_values, d_scores, d_directions = [], [], []
    for value, share, rstd, score, later in zip(values, shares, rstds, scores, d_later, strict=False):
        d_scores.append(share * _dot(d_mixed, value - mixed))
        d_dot = d_scores[-1] * rstd
        d_directions.append(d_dot * value)
        shrink = d_dot * score * rstd / width
        d_values.append(_total([share * d_mixed + d_dot * direction - shrink * value, later]))
    d_direction = _over_tokens(_total(d_directions), direction)
    return (
        [_output(d_value, source.dtype) for d_value, source in zip(d_values, sources, strict=True)],
        _output(d_values[-1], narrow) if narrow else None,
        None if far is None else _output(shares[-1] * d_mixed, far.dtype),
        None if far is None else -_total(d_scores).squeeze(-1),
        (d_direction if gain is None else d_direction * gain).to(query.dtype),
        None if gain is None else (d_direction * query).to(gain.dtype),
        d_weight,
        d_bias,
    )


def mix_forward(sources: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
    rows = materialize(weights).unbind(-2)
    return [_output(_total(map(torch.mul, row.split(1, -1), sources)), sources[0].dtype) for row in rows]


def mix_backward(
    sources: Sequence[Tensor], weights: Tensor, d_fars: Sequence[Tensor], d_later: Sequence[Tensor | None]
) -> tuple[list[Tensor], Tensor]:
    d_sources = [
        _output(_total([*map(torch.mul, column.split(1, -1), d_fars), later]), sources[0].dtype)
        for column, later in zip(weights.unbind(-1), d_later, strict=True)
    ]
    pairs = [_dot(d_far.to(weights.dtype), source) for d_far in d_fars for source in sources]
    return d_sources, _output(torch.cat(pairs, -1).view(weights.shape))


def score_forward(sources: Sequence[Tensor], terms: Sequence[Tensor], eps: float) -> tuple[Tensor, Tensor]:
    (directions,) = terms
    values = [source.to(directions.dtype) for source in sources]
    rstds = torch.stack([_rstd(value, eps).squeeze(-1) for value in values])
    with without_autocast(directions):
        dots = torch.stack([value @ directions.T for value in values])
    return _output(dots * rstds.unsqueeze(-1)), _output(rstds)


def score_backward(
    sources: Sequence[Tensor], directions: Tensor, d_dots: Tensor, shrinks: Tensor, d_later: Sequence[Tensor]
) -> tuple[list[Tensor], Tensor]:
    reads, width = directions.shape
    d_sources, d_directions = [], []
    with without_autocast(directions):
        for source, d_dot, shrink, later in zip(sources, d_dots, shrinks, d_later, strict=True):
            value = source.to(directions.dtype)
            d_sources.append(_output(later + d_dot @ directions - shrink.unsqueeze(-1) * value, source.dtype))
            d_directions.append(d_dot.reshape(-1, reads).T @ value.reshape(-1, width))
    return d_sources, _total(d_directions)
