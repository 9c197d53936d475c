"""The ops on the CPU. They run as they stand, or are traced into Inductor's graph and become its loops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnres_fx.codegen import formulas
from attnres_fx.codegen.launch import rows_and_width
from attnres_fx.codegen.precision import wide_dtype, without_autocast
from attnres_fx.codegen.read_plan import ReadSpec
from attnres_fx.internals.inductor import static_size, tree_map_only, unaliased_view

TILE = 16  # tokens whose rows stay in the cache while their columns are summed


def _run(formula: Callable[..., Any], stream: Tensor, rows: Any, *vectors: Any, **settings: Any) -> Any:
    """`rows` holds the tensors that have the stream's tokens."""
    tokens, _ = rows_and_width(stream)
    tile = TILE if (static_size(tokens) or 1) % TILE == 0 else 1
    rows = tree_map_only(Tensor, lambda tensor: tensor.contiguous().view(tokens // tile, tile, -1), rows)
    return formula(*rows, *vectors, **settings)


def _shaped(results: Any, like: Any) -> Any:
    return tree_map_only(Tensor, lambda result: unaliased_view(result, like.shape), results)


def read_forward(sources: list[Tensor], addends: list[Tensor], far: Any, far_lse: Any, *others: Any) -> Any:
    stream, vectors, keep_stats, spec = [*sources, *addends][0], others[:4], others[4], ReadSpec(*others[5:])
    rows = sources, addends, far, far_lse
    *results, stats = _run(formulas.read_forward, stream, rows, vectors, spec=spec, keep_stats=keep_stats)
    return *_shaped(results, stream), stats.flatten(0, 1) if keep_stats else None


def read_backward(sources: list[Tensor], far: Any, far_lse: Any, *others: Any) -> Any:
    vectors, rows, narrow, spec = (
        others[:4],
        (sources, far, far_lse, *others[4:8]),
        others[8],
        ReadSpec(*others[9:]),
    )
    results = _run(formulas.read_backward, sources[0], rows, vectors, spec=spec, narrow=narrow)
    d_vectors = [
        None if tiles is None else tiles.sum(0).to(vector.dtype)
        for tiles, vector in zip(results[4:], vectors, strict=True)
    ]
    return *_shaped(results[:3], sources[0]), _shaped(results[3], far_lse), *d_vectors


def mix_forward(sources: list[Tensor], weights: Tensor) -> list[Tensor]:
    return _shaped(_run(formulas.mix_forward, sources[0], (sources, weights)), sources[0])


def mix_backward(sources: list[Tensor], weights: Tensor, *gradients: Any) -> tuple[list[Tensor], Tensor]:
    d_sources, d_weights = _run(formulas.mix_backward, sources[0], (sources, weights, *gradients))
    return _shaped(d_sources, sources[0]), _shaped(d_weights, weights)


def softmax_forward(scores: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    logits = torch.cat(scores)
    return _copy(logits.softmax(0).permute(1, 2, 0)), [*map(_copy, logits.logsumexp(0).unbind(-1))]


def softmax_backward(d_lses: list[Tensor], weights: Tensor, d_weights: Tensor) -> Tensor:
    shares = weights.permute(2, 0, 1)
    pulls = _copy(d_weights.permute(2, 0, 1)).mul_(shares)
    return pulls.addcmul_(shares, torch.stack(d_lses, -1) - pulls.sum(0))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def score_forward(
    sources: Sequence[Tensor], terms: Sequence[Tensor], sizes: list[int], eps: float
) -> tuple[list[Tensor], Tensor]:
    wide, width = wide_dtype(sources), sources[0].shape[-1]
    directions = torch.stack(list(terms)).sum(0, dtype=wide)
    dots, lengths = [], []
    with without_autocast(directions):
        for source in sources:
            value = source.to(wide).reshape(-1, width)
            dots.append(value @ directions.T)
            lengths.append(torch.linalg.vector_norm(value, dim=-1))
        rstds = (torch.stack(lengths).square() / width + eps).rsqrt()
        return [*map(_copy, (torch.stack(dots) * rstds.unsqueeze(-1)).split(sizes, -1))], rstds


def score_backward(
    sources: Sequence[Tensor],
    directions: Tensor,
    scores: list[Tensor],
    rstds: Tensor,
    d_scores: list[Tensor],
    d_later: Sequence[Tensor],
) -> tuple[list[Tensor], Tensor]:
    (reads, width), wide = directions.shape, directions.dtype
    d_dots = torch.cat(d_scores, -1) * rstds.unsqueeze(-1)
    shrinks = (d_dots * torch.cat(scores, -1)).sum(-1) * rstds / width
    d_sources, d_directions = [], directions.new_zeros(reads, width)
    for source, d_dot, shrink, later in zip(sources, d_dots, shrinks, d_later, strict=True):
        value = source.to(wide).reshape(-1, width)
        d_value = torch.addcmul(later.reshape(-1, width), value, shrink.unsqueeze(-1), value=-1)
        d_sources.append(d_value.addmm_(d_dot, directions).view(source.shape).to(source.dtype).contiguous())
        d_directions.addmm_(d_dot.T, value)
    return d_sources, d_directions
