"""Manifold-constrained Hyper-Connections, in the form that DeepSeek-V4 uses."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from attnres_fx.rules.base import Site, State
from attnres_fx.rules.streams import INIT_STD, MultiStream, deposit, gather, project, remix

_FLOOR = 1e-6  # keeps weights, and the sums that Sinkhorn divides by, above zero


class _Logits(nn.Module):
    """An affine function of all the streams together."""

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, features))
        self.bias = nn.Parameter(torch.empty(outputs))
        self.scale = nn.Parameter(torch.empty(1))

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)
        nn.init.zeros_(self.bias)
        nn.init.ones_(self.scale)

    def forward(self, normalised: Tensor) -> Tensor:
        return self.scale * project(normalised, self.weight) + self.bias


def sinkhorn(logits: Tensor, iterations: int) -> Tensor:
    """Nearly doubly stochastic matrices from `logits` [..., n, n]."""
    # With the tokens last, each sum adds whole rows of memory.
    matrix = logits.movedim((-2, -1), (0, 1)).contiguous().softmax(1) + _FLOOR
    for dim in [0] + [1, 0] * (iterations - 1):
        matrix = matrix / (matrix.sum(dim, keepdim=True) + _FLOOR)
    return matrix.movedim((0, 1), (-2, -1)).contiguous()


class ManifoldHyperConnections(MultiStream):
    """Hyper-Connections with sigmoid gates and a doubly stochastic mixing matrix."""

    iterations: ClassVar[int] = 20

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        features = self.streams * site.width
        self.mixing = _Logits(features, self.streams**2)
        self.writing = _Logits(features, self.streams)
        self.reading = _Logits(features, self.streams)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for logits in (self.mixing, self.writing, self.reading):
            logits.reset_parameters()

    def write(self, state: State, update: Tensor) -> State:
        (streams,) = state
        normalised = self.normalised(streams.flatten(-2))
        matrix = sinkhorn(
            self.mixing(normalised).unflatten(-1, (self.streams, self.streams)), self.iterations
        )
        return (deposit(remix(streams, matrix), update, 2 * self.writing(normalised).sigmoid()),)

    def read(self, state: State) -> Tensor:
        (streams,) = state
        return gather(streams, self.reading(self.normalised(streams.flatten(-2))).sigmoid() + _FLOOR)
