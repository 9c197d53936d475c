"""AttnRes as it is written without this compiler: by hand, or on a published kernel.

A read takes the sources, the query, the gain and the norm that follows, and returns the normed mix.
"""

import os
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPS = 1e-6

Read = Callable[[list[Tensor], Tensor, Tensor, nn.Module], Tensor]


def textbook(sources: list[Tensor], query: Tensor, gain: Tensor, norm: Callable[[Tensor], Tensor]) -> Tensor:
    """Stack, norm, softmax."""
    values = torch.stack(sources)
    weights = (F.rms_norm(values, gain.shape, gain, EPS) @ query).softmax(0)
    return norm((weights.unsqueeze(-1) * values).sum(0))


def definition(sources: list[Tensor], query: Tensor, gain: Tensor, norm: nn.Module) -> Tensor:
    """In at least fp32, and with no stack of sources, which suits Inductor better."""
    wide = torch.promote_types(query.dtype, torch.float32)
    values, direction = [source.to(wide) for source in sources], query.to(wide) * gain.to(wide)
    scores = [(value * direction).sum(-1) * (value.square().mean(-1) + EPS).rsqrt() for value in values]
    weights = torch.stack(scores).softmax(0).unsqueeze(-1)
    return norm(sum(weight * value for weight, value in zip(weights, values, strict=True)).to(query.dtype))


def _alike(sources: list[Tensor]) -> list[Tensor]:
    """The published kernels take sources of one dtype, which under autocast is the writes'."""
    return [source.to(sources[-1].dtype) for source in sources]


def fla(gluon: bool) -> Read:
    os.environ.update(FLA_GLUON="0", FLA_ATTNRES_GLUON=str(int(gluon)))
    from fla.ops.attnres import fused_attnres

    def read(sources: list[Tensor], query: Tensor, gain: Tensor, norm: nn.Module) -> Tensor:
        if isinstance(norm, nn.RMSNorm):
            return fused_attnres(query, _alike(sources), gain, norm.weight, EPS)
        return norm(fused_attnres(query, _alike(sources), gain, None, EPS))

    return read


def liger() -> Read:
    from liger_kernel.ops.attn_res import LigerAttnResFunction

    return lambda sources, query, gain, norm: norm(
        LigerAttnResFunction.apply(torch.stack(_alike(sources)), query, gain, EPS)
    )


def fast_attnres() -> Read:
    from attnres import attnres

    return lambda sources, query, gain, norm: norm(
        attnres(_alike(sources), (query * gain).bfloat16(), eps=EPS)
    )


class Depth(nn.Module):
    """The queries and gains of a hand-written model, with its way to write and to read."""

    def __init__(
        self, queries: Sequence[Tensor], gains: Sequence[Tensor], block_size: int, read: Read
    ) -> None:
        super().__init__()
        self.queries, self.gains = nn.ParameterList(queries), nn.ParameterList(gains)
        self.block_size, self.read = block_size, read

    def written(self, sources: list[Tensor], index: int, update: Tensor) -> list[Tensor]:
        return [*sources[:-1], sources[-1] + update] if index % self.block_size else [*sources, update]

    def forward(self, sources: list[Tensor], index: int, norm: nn.Module) -> Tensor:
        return self.read(sources, self.queries[index], self.gains[index], norm)


class TwoPhaseDepth(Depth):
    """flash-attn-res mixes the finished blocks once for a block's reads, then merges the running sum in."""

    def __init__(self, queries: Sequence[Tensor], gains: Sequence[Tensor], block_size: int) -> None:
        import flash_attn_res

        super().__init__(queries, gains, block_size, flash_attn_res.phase_2_online_softmax_merge_triton_op)
        self.mix_finished = flash_attn_res.phase_1_batched_attention_triton_op

    def forward(self, sources: list[Tensor], index: int, norm: nn.Module) -> Tensor:
        *finished, running = _alike(sources)
        if index % self.block_size == 0:
            reads = range(index, min(index + self.block_size, len(self.queries)))
            directions = torch.stack([self.queries[read] * self.gains[read] for read in reads])
            mixes, lses = self.mix_finished(torch.stack(finished), directions, EPS)
            self.block = list(zip(directions.unbind(), mixes.unbind(), lses.unbind(), strict=True))
        direction, mix, lse = self.block.pop(0)
        return norm(self.read(running, direction, mix, lse, EPS))
