"""The steps of a scheduled chain, as the passes put them into a graph.

Each step that takes sources also returns them, last. A later step takes those aliases, so its backward pass
hands this one the sources' gradients so far, and the kernels add to them: autograd has nothing left to sum.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnres_fx.codegen import kernels
from attnres_fx.codegen.read_plan import ReadSpec

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of an fp32 mantissa


def _dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def _aliases(ctx: Any, sources: Sequence[Tensor], constant: Sequence[Tensor] = ()) -> list[Tensor]:
    ctx.set_materialize_grads(False)
    aliases = [source.view_as(source) for source in sources]
    frozen = [alias for alias, source in zip(aliases, sources, strict=True) if not source.requires_grad]
    ctx.mark_non_differentiable(*frozen, *constant)
    return aliases


def _rows(matrix: Tensor) -> list[Tensor]:
    # Inductor stacks up to eight gradients in one kernel, and more in a kernel each.
    return [row for rows in matrix.split(8) for row in rows.unbind()]


def _or_zeros(gradients: Sequence[Tensor | None], values: Sequence[Tensor]) -> list[Tensor]:
    return [
        torch.zeros_like(value) if gradient is None else gradient
        for gradient, value in zip(gradients, values, strict=True)
    ]


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *tensors: Any) -> tuple[Tensor | None, ...]:
        spec, copies, count, training = ctx.settings = settings
        parameters, sources, addends = tensors[:6], tensors[6 : 6 + count], tensors[6 + count :]
        summed, raw, normed, stats = kernels.read_forward(sources, addends, *parameters, training, *spec)
        ctx.save_for_backward(*parameters, stats, *sources, *([summed] if addends else []))
        ctx.addends = [addend.dtype for addend in addends]
        frozen = [summed] if addends and not any(addend.requires_grad for addend in addends) else []
        normeds = [normed.view_as(normed) if copy else normed for copy in range(copies)]
        return summed, raw, *normeds, *_aliases(ctx, sources, frozen)

    @staticmethod
    def backward(ctx: Any, d_summed: Any, d_raw: Any, *others: Any) -> tuple[Tensor | None, ...]:
        spec, copies, count, _ = ctx.settings
        saved = ctx.saved_tensors
        *parameters, weight, bias, stats = saved[:7]
        d_normed = [gradient for gradient in others[:copies] if gradient is not None]
        d_sources = [*others[copies:], *([d_summed] if ctx.addends else [])]
        d_narrow, d_parameters = None, [None] * 6
        narrow = next((dtype for dtype in ctx.addends if dtype != spec.summed), None)
        if d_normed or d_raw is not None:
            norm = (weight, bias) if d_normed else (None, None)
            d_sources, d_narrow, *d_parameters = kernels.read_backward(
                saved[7:], *parameters, *norm, stats, d_raw, d_normed, d_sources, narrow, *spec
            )
        d_addends = [
            d_narrow if dtype == narrow and d_narrow is not None else d_sources[-1] for dtype in ctx.addends
        ]
        return None, *d_parameters, *d_sources[:count], *d_addends


def fused_read(
    sources: Sequence[Tensor],
    addends: Sequence[Tensor],
    far: Tensor | None,
    far_lse: Tensor | None,
    query: Tensor,
    gain: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    copies: int,
    **spec: Any,
) -> tuple[Tensor | None, ...]:
    """Gives the sum of `addends`, the read, `copies` aliases of its norm, and the sources.

    With an alias for each consumer of the norm, the backward kernel sums their gradients as it loads them.
    """
    tensors = (far, far_lse, query, gain, weight, bias, *_dense([*sources, *addends]))
    training = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in tensors
    )
    return _Read.apply((ReadSpec(**spec), copies, len(sources), training), *tensors)


def stack_directions(
    queries: Sequence[Tensor], gains: Sequence[Tensor | None], *, dtype: torch.dtype
) -> tuple[Any, ...]:
    """Gives a matrix with `query * gain` for each read, that matrix as terms, and its rows.

    Tensor cores multiply in the sources' `dtype`. The terms are of that dtype and sum to the fp32 matrix.
    """
    wide = torch.promote_types(dtype, torch.float32)
    factors = [
        torch.ones_like(query) if gain is None else gain for query, gain in zip(queries, gains, strict=True)
    ]
    directions = torch.stack(list(queries)).to(wide) * torch.stack(factors).to(wide)
    terms = [directions.detach()]
    if dtype in _DROPPED_BITS:
        narrow = all(vector.dtype.itemsize == 2 for vector in (*queries, *factors))
        for _ in range(1 if narrow else 2):
            # A mask, because Inductor would drop a cast there and back.
            head = (terms[-1].view(torch.int32) & -(1 << _DROPPED_BITS[dtype])).view(wide)
            terms[-1:] = head, terms[-1] - head
        terms = [term.to(dtype) for term in terms]
    return directions, terms, *_rows(directions)


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sizes: Sequence[int], eps: float, terms: list[Tensor], directions: Tensor, *sources: Tensor
    ) -> tuple[Tensor, ...]:
        scores, rstds = kernels.score_forward(sources, terms, sizes, eps)
        ctx.save_for_backward(directions, rstds, *scores, *sources)
        ctx.groups = len(sizes)
        return *scores, *_aliases(ctx, sources)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        d_scores, d_later = gradients[: ctx.groups], gradients[ctx.groups :]
        if all(d_piece is None for d_piece in d_scores):
            return None, None, None, None, *d_later
        directions, rstds, *saved = ctx.saved_tensors
        scores, sources = saved[: ctx.groups], saved[ctx.groups :]
        d_sources, d_directions = kernels.score_backward(
            sources, directions, scores, rstds, _or_zeros(d_scores, scores), _or_zeros(d_later, sources)
        )
        return None, None, None, d_directions, *d_sources


def score_sources(
    sources: Sequence[Tensor],
    directions: Tensor,
    terms: Sequence[Tensor],
    *,
    first: int,
    sizes: Sequence[int],
    eps: float,
) -> tuple[Tensor, ...]:
    """Gives the scores, [sources, tokens, reads], of each group from row `first` on, and the sources."""
    rows = slice(first, first + sum(sizes))
    return _Score.apply(sizes, eps, [term[rows] for term in terms], directions[rows], *_dense(sources))


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *scores: Tensor) -> tuple[Tensor, ...]:
        weights, lses = kernels.softmax_forward(scores)
        ctx.save_for_backward(weights)
        ctx.sizes = [len(piece) for piece in scores]
        return weights, *lses

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor, *d_lses: Tensor) -> tuple[Tensor, ...]:
        return kernels.softmax_backward(d_lses, *ctx.saved_tensors, d_weights).split(ctx.sizes)


def far_softmax(scores: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Gives a group's softmax over its far sources, [tokens, reads, sources], and each read's log-sum-exp."""
    return _Softmax.apply(*scores)


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(weights, *sources)
        return *kernels.mix_forward(sources, weights), *_aliases(ctx, sources)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        weights, *sources = ctx.saved_tensors
        d_fars, d_later = gradients[: -len(sources)], gradients[-len(sources) :]
        if all(d_far is None for d_far in d_fars):
            return None, *d_later
        filled = _or_zeros(d_fars, [sources[0]] * len(d_fars))
        d_sources, d_weights = kernels.mix_backward(sources, weights, filled, d_later)
        return d_weights, *d_sources


def far_mix(sources: Sequence[Tensor], weights: Tensor) -> tuple[Tensor, ...]:
    """Gives one mix for each read of the group, and the sources."""
    return _Mix.apply(weights, *_dense(sources))


TAKE_SOURCES = (fused_read, score_sources, far_mix)
STEPS = (*TAKE_SOURCES, stack_directions, far_softmax)
