"""What the designs with several parallel streams share."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from attnres_fx.rules.base import Rule, State

INIT_STD = 0.02


class MultiStream(Rule):
    """The state is one tensor [..., streams, width], which starts as copies of the embedding."""

    streams: ClassVar[int] = 4

    def start(self, embedding: Tensor) -> State:
        return (torch.stack([embedding] * self.streams, -2),)

    def normalised(self, values: Tensor) -> Tensor:
        """RMS-normalised over the last dimension, in at least fp32."""
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        return F.rms_norm(wide, wide.shape[-1:], eps=self.site.eps)


def project(values: Tensor, weight: Tensor) -> Tensor:
    return F.linear(values, weight.to(values.dtype))


# These multiply and sum where a matmul would do, because autocast would round the streams for a matmul.


def gather(streams: Tensor, weights: Tensor) -> Tensor:
    """The sum of `weights[..., i] * streams[..., i, :]`."""
    return (weights.unsqueeze(-1) * streams).sum(-2).to(streams.dtype)


def remix(streams: Tensor, matrix: Tensor) -> Tensor:
    """Stream j becomes the sum of `matrix[..., i, j] * streams[..., i, :]`."""
    return gather(streams.unsqueeze(-3), matrix.mT)


def deposit(streams: Tensor, update: Tensor, weights: Tensor) -> Tensor:
    """Stream i gains `weights[..., i] * update`."""
    return (streams + weights.unsqueeze(-1) * update.unsqueeze(-2)).to(streams.dtype)
