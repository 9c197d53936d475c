"""Highway Networks (arXiv 1505.00387)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnres_fx.rules.base import Rule, Site, State


class Highway(Rule):
    """`h = (1 - g) * h + g * update`, with `g = sigmoid(weight @ h + bias)`."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.weight = nn.Parameter(torch.empty(site.width, site.width))
        self.bias = nn.Parameter(torch.empty(site.width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        # Gates of 1 / (writes + 1) carry about 1 / e of the embedding to the end, at any depth.
        nn.init.constant_(self.bias, -math.log(self.site.writes))

    def write(self, state: State, update: Tensor) -> State:
        (stream,) = state
        gate = F.linear(stream.to(self.weight.dtype), self.weight, self.bias).sigmoid()
        return (stream + gate * (update - stream),)

    def read(self, state: State) -> Tensor:
        return state[0]
